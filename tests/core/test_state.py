"""The lead agent's decisions on a `State`: when to save, what to rescue, and what to keep."""

from runward._core.changes import kept_changes
from runward._core.group import messages as m
from runward._core.group.autosave import period_s
from runward._core.group.rescue import OFFER_WAIT_S, WRITE_WAIT_S
from runward._model import records as r
from runward._model.checkpoints import SaveKind, StateSave
from tests.core.kit import KILLED, Group, only, row


def step(group, number, ranks=(0, 1, 2), own=lambda rank: 0, sent=True):
    marks = (
        m.Stepped(
            rank,
            number,
            holds=True,
            digests={"model": number, "own": own(rank)},
            parts={"own": bytes([own(rank)])} if sent else {},
        )
        for rank in ranks
    )
    return group.send(*marks)


def staged(number):
    return m.Shard("staged", state=StateSave(SaveKind.AUTOMATIC, number))


def told(instructions, kind):
    replies = (each for each in instructions if isinstance(each, m.Reply))
    return [(each.ranks, each.answer) for each in replies if isinstance(each.answer, kind)]


def saves(instructions):
    [(_, answer)] = told(instructions, m.Answer)
    return answer.next_step.saves


def save(group, number):
    return group.send(
        *(m.Saved(rank, row(1), None if rank else staged(number)) for rank in range(3))
    )


def test_saving_takes_a_hundredth_of_the_time_and_never_overlaps():
    assert [period_s(0.001, 10), period_s(0.001, 1e6), period_s(3, 10)] == [1, 60, 300]
    group = Group(workers=3)
    assert not saves(step(group, 1))
    group.wait(2)
    assert saves(step(group, 2))
    group.wait(2)
    assert not saves(step(group, 3))
    assert only(m.Discard, save(group, 2)) == []
    group.wait(199)
    assert not saves(step(group, 4))
    group.wait(2)
    assert saves(step(group, 5))
    assert [each.manifest.state.step for each in only(m.Discard, save(group, 5))] == [2]


def test_a_survivor_writes_the_dead_rank_s_own_part_and_the_failure_waits_for_the_commit():
    group = Group(workers=3)
    step(group, 1, own=lambda rank: rank)
    assert told(group.send(m.Exited(0, KILLED)), m.AskOffer) == [((1, 2), m.AskOffer())]
    parts = {"model": {0: None}, "own": {0: b"\0", 1: None, 2: b"\2"}}
    assert told(group.send(m.Offer(1, (1,))), m.WriteRescue) == [
        ((1,), m.WriteRescue(1, parts, False))
    ]
    group.send(m.Offer(2, (1,)))
    [(ranks, _)] = told(group.send(m.Exited(1, KILLED)), m.WriteRescue)
    assert ranks == (2,)
    assert m.StopWorkers(0.0) in group.send(m.Saved(2, row(1), staged(1), is_rescue=True))
    assert [type(news) for news in group.news[-2:]] == [r.CheckpointCommitted, r.AttemptFailed]


def test_a_step_that_the_dead_rank_had_not_finished_counts_only_if_all_ranks_were_alike():
    for own, is_rescued in ((lambda rank: 0, True), (lambda rank: rank, False)):
        group = Group(workers=3)
        step(group, 1, own=own)
        step(group, 2, ranks=(1, 2))
        group.send(m.Exited(0, KILLED))
        orders = told(group.send(m.Offer(1, (2,)), m.Offer(2, (2,))), m.WriteRescue)
        assert bool(orders) == is_rescued != bool(group.failures)


def test_a_part_that_only_the_dead_rank_had_stops_the_rescue():
    group = Group(workers=3)
    step(group, 1, own=lambda rank: rank == 0, sent=False)
    group.send(m.Exited(0, KILLED))
    assert m.StopWorkers(0.0) in group.send(m.Offer(1, (1,)), m.Offer(2, (1,)))


def test_a_rescue_has_a_time_limit():
    for offers, wait_s in (((), OFFER_WAIT_S), ((m.Offer(1, (1,)),), WRITE_WAIT_S)):
        group = Group(workers=3)
        step(group, 1)
        group.send(m.Exited(0, KILLED), *offers)
        assert m.StopWorkers(0.0) not in group.wait(wait_s - 1)
        assert m.StopWorkers(0.0) in group.wait(2)


def test_only_numbers_that_the_code_has_changed_replace_saved_ones():
    then = {"g/lr": 0.0, "g/initial_lr": 1.0, "g/decay": 0.1, "count": 0, "eps": 1}
    now = then | {"g/initial_lr": 2.0, "g/decay": 0.2, "count": 5}
    saved = then | {"g/lr": 0.25, "count": 9}
    assert kept_changes(then, now, saved) == {"g/lr": 0.5, "g/initial_lr": 2.0, "g/decay": 0.2}
