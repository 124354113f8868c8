from random import Random

import pytest
from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.attempt import PREEMPTION_NOTICE_S, SILENCE_WARNING_S, UNEVEN_WARNING_S
from runward._core.group.machine import GroupMachine
from runward._core.group.root_cause import CULPRIT_WAIT_S, PEERS_WAIT_S
from runward._core.retry import MAX_WARNED_ENDINGS, PROGRESS_S
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.retry import Spent, Verdict
from runward._model.spec import Script
from runward._present.reasons import headline, say
from tests.core.kit import (
    BUG,
    DISK_FULL,
    ECHO,
    EXITED,
    GRACE_S,
    KILLED,
    SLOW_SHARD,
    Group,
    manifest,
    only,
    report,
    row,
    training,
)

SHARD = m.Shard("staged")
STACKS = m.StacksDumped(1, "rank 1 is at data.py:40")


def lose_a_worker(group):
    return group.send(m.Exited(0, KILLED)) + group.reap()


# The culprit.


def test_connection_errors_wait_for_the_culprit_and_are_folded():
    group = Group(workers=3)
    group.send(m.Raised(0, ECHO), m.Raised(2, ECHO))
    group.wait(CULPRIT_WAIT_S - 1)
    assert group.send(m.Raised(1, BUG)) == [m.StopWorkers(GRACE_S)]
    [failure] = group.failures
    assert headline(failure) == "rank 1 raised ValueError: bad shape"
    assert failure.echoes == (replace(ECHO, ranks=(0, 2)),)
    assert group.decisions[0].verdict is Verdict.NOT_RETRIED


def test_connection_errors_with_no_culprit_are_a_lost_worker():
    group = Group()
    group.send(m.Raised(0, ECHO))
    assert group.wait(CULPRIT_WAIT_S) == [m.StopWorkers(0.0)]
    assert group.decisions[0].restarts


def test_a_hang_timeout_does_not_cut_the_wait_for_the_culprit_short():
    group = Group(hang_timeout_s=2.0)
    group.send(m.Raised(0, ECHO))
    group.wait(2)
    group.send(STACKS, m.Raised(1, BUG))
    assert group.failures[0].cause == replace(BUG, ranks=(1,))


def test_an_exception_waits_briefly_for_ranks_that_fail_alike():
    group = Group(workers=3)
    group.send(m.Raised(0, BUG), m.Exited(0, EXITED), m.Raised(1, BUG))
    assert group.failures == []
    group.wait(PEERS_WAIT_S)
    assert group.failures[0].faults == (replace(BUG, ranks=(0, 1)),)


def test_an_exception_does_not_wait_for_ranks_that_are_blocked():
    group = Group()
    assert group.send(m.Join(1, m.Op.BARRIER), m.Raised(0, BUG)) == [m.StopWorkers(GRACE_S)]


def test_after_a_death_by_signal_the_survivors_are_stopped_at_once():
    assert Group(workers=3).send(m.Exited(1, KILLED)) == [m.StopWorkers(0.0)]


def test_a_rank_that_died_with_no_word_is_never_blamed_on_a_peer():
    group = Group(workers=3)
    group.send(m.Raised(0, BUG), m.Exited(1, KILLED))
    assert headline(group.failures[0]) == "rank 1 was killed by SIGKILL"


def test_an_abort_signal_may_be_the_echo_of_an_exception():
    group = Group(workers=3)
    group.send(m.Raised(0, BUG), m.Exited(1, replace(KILLED, signal="SIGABRT")))
    assert group.failures[0].cause == replace(BUG, ranks=(0,))


def test_faults_of_workers_that_we_stopped_are_no_failure():
    group = Group()
    group.send(i.StopGroup(GRACE_S), m.Raised(0, ECHO), m.Exited(1, KILLED))
    group.reap()
    assert (group.failures, group.news[-1]) == ([], e.GroupEnded())


# Restarts.


def test_the_first_restart_is_at_once_from_the_last_checkpoint():
    group = Group()
    group.report(1, shard=SHARD)
    group.report(2)
    [spawn] = only(m.SpawnWorkers, lose_a_worker(group))
    assert (spawn.attempt, spawn.latest.row.report) == (2, 1)


def test_the_second_restart_waits():
    group = Group()
    lose_a_worker(group)
    assert not only(m.SpawnWorkers, lose_a_worker(group))
    assert group.wait(0.7) == []
    assert group.wait(0.3) == [m.SpawnWorkers(3, None)]


@pytest.mark.parametrize("order", [i.HoldRestarts(True), i.StopGroup(GRACE_S)])
def test_a_hold_or_a_stop_ends_a_group_that_waits_to_restart(order):
    group = Group()
    lose_a_worker(group)
    lose_a_worker(group)
    group.send(order)
    assert (group.news[-2:], group.wait(60)) == ([r.AttemptEnded(), e.GroupEnded()], [])


@pytest.mark.parametrize(
    ("saves", "lasts_s", "verdict"),
    [
        ([False, False, False], PROGRESS_S - 1, Verdict.REPEATED),
        ([False, False, False], PROGRESS_S, Verdict.RESTART),
        ([False, False, True], 0, Verdict.RESTART),
        ([True, False, False], PROGRESS_S, Verdict.REPEATED),
    ],
)
def test_progress_is_a_checkpoint_or_without_any_five_minutes(saves, lasts_s, verdict):
    group = Group()
    for save in saves:
        group.report(1, shard=SHARD if save else None)
        group.wait(lasts_s)
        lose_a_worker(group)
        group.wait(group.decisions[-1].delay_s)
    assert group.decisions[-1].verdict is verdict


def stopped_after_a_requeue():
    """Its first agent was lost in attempt 1, and its second has yet to survey the storage."""
    order, sent = i.StartGroup(training(), 1, Spent(), None, 0), e.FromGroup(1, r.AttemptStarted(1))
    machine = GroupMachine(order, 1, Random(0), [sent], KILLED)
    machine.start()
    assert machine.handle(i.StopGroup(GRACE_S), 0.0) == []
    return machine


def test_a_stop_after_a_requeue_still_tells_what_the_lost_agent_had_saved():
    out = stopped_after_a_requeue().handle(m.Surveyed(e.StoredState((manifest(0),), row(7))), 0.0)
    assert [told.news for told in out] == [
        r.CheckpointCommitted(manifest(0)),
        r.AttemptEnded(row(7), was_lost=True),
        e.GroupEnded(),
    ]


@pytest.mark.parametrize("trouble", [m.Held("timed out"), m.Surveyed(DISK_FULL)])
def test_trouble_with_the_storage_does_not_hold_that_stop_up(trouble):
    out = stopped_after_a_requeue().handle(trouble, 0.0)
    assert [told.news for told in out[-2:]] == [r.AttemptEnded(was_lost=True), e.GroupEnded()]


def test_a_group_that_cannot_start_ends_without_a_failure():
    group = Group()
    lose_a_worker(group)
    group.send(m.CannotStart("no more processes"))
    group.reap()
    assert (len(group.failures), group.news[-1]) == (1, e.GroupEnded("no more processes"))


def test_workers_that_linger_after_returning_are_stopped_and_still_succeed():
    group = Group()
    group.send(m.Returned(0, {"acc": 1}), m.Returned(1, "ignored"))
    assert group.wait(GRACE_S) == [m.StopWorkers(GRACE_S)]
    group.send(m.Exited(0, KILLED))
    group.reap()
    assert group.news[-2] == r.AttemptEnded(returned=True, value={"acc": 1})


# Silence.


def test_a_hang_is_dumped_and_restarted():
    group = Group(hang_timeout_s=30.0)
    group.wait(20)
    group.report(1)
    assert group.wait(29) == []
    assert group.wait(1) == [m.DumpStacks(1)]
    assert group.send(STACKS) == [m.StopWorkers(0.0)]
    cause = group.failures[0].cause
    assert (cause.exit, cause.traceback) == (Exit.WORKER_HUNG, STACKS.text)
    assert group.decisions[0].restarts


def test_workers_that_wake_while_being_dumped_are_spared():
    group = Group(hang_timeout_s=30.0)
    group.wait(30)
    group.report(1)
    assert (group.send(STACKS), group.failures) == ([], [])


def test_waiting_for_the_controller_is_no_hang():
    group = Group(hang_timeout_s=30.0)
    group.send(m.AskCheckpoints(0, validated=True))
    assert group.wait(1000) == []
    assert group.send(i.ListCheckpoints(0, (), question=len(group.news) - 1)) == []
    group.send(i.ListCheckpoints(0, (), question=len(group.news)))
    assert group.wait(30) == [m.DumpStacks(1)]


def test_without_a_timeout_silence_gets_one_warning():
    group = Group()
    for number in (1, 2):
        group.report(number)
        assert group.wait(SILENCE_WARNING_S) == [m.DumpStacks(1)]
        assert group.send(STACKS) == []
    assert group.warnings == ["no report for 10 min: rank 1 is at data.py:40"]


@pytest.mark.parametrize(("reports", "dumps"), [(False, []), (True, [m.DumpStacks(1)])])
def test_output_is_a_sign_of_life_only_for_a_script_that_never_reports(reports, dumps):
    group = Group(task=Script(("train.py",)), hang_timeout_s=30.0)
    if reports:
        group.report(1)
    group.wait(20)
    group.send(m.Printed())
    assert group.wait(20) == dumps


# Preemption.


def test_all_ranks_learn_of_one_rank_s_warning_at_the_same_step():
    group = Group()
    assert group.join(m.Op.PREEMPTION) == [m.Reply((0, 1), m.Answer())]
    group.send(m.Warned(1, "SIGTERM"))
    group.wait(10)
    notice = m.Preemption("SIGTERM", (1,), PREEMPTION_NOTICE_S - 10)
    assert group.join(m.Op.PREEMPTION) == [m.Reply((0, 1), m.Answer(preemption=notice))]
    assert only(e.Preempting, group.news) == [e.Preempting("SIGTERM")]


@pytest.mark.parametrize(("saves", "wait_s"), [(False, PREEMPTION_NOTICE_S), (True, GRACE_S)])
def test_warned_workers_are_stopped_sooner_once_they_have_saved(saves, wait_s):
    group = Group()
    assert group.send(i.WarnGroup("SIGUSR1")) == [m.SignalWorkers("SIGUSR1")]
    group.report(1, shard=SHARD if saves else None)
    assert group.wait(wait_s - 1) == []
    assert group.wait(1) == [m.StopWorkers(GRACE_S)]
    assert headline(group.failures[0]) == "ranks 0, 1 were preempted (SIGUSR1)"
    assert group.decisions[0].spent == Spent(preemptions=1)
    assert only(m.SpawnWorkers, group.reap())


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(KILLED, Kind.PREEMPTED), (EXITED, Kind.PREEMPTED), (ECHO, Kind.PREEMPTED), (BUG, Kind.USER)],
)
def test_after_a_warning_anything_but_a_bug_is_the_preemption(fault, kind):
    group = Group(workers=1)
    group.send(m.Warned(0, "SIGTERM"), m.Raised(0, fault))
    assert group.failures[0].cause.kind is kind


def test_workers_that_always_leave_at_a_warning_and_never_save_are_not_restarted_for_ever():
    group = Group(workers=1)
    for _ in range(MAX_WARNED_ENDINGS):
        group.send(m.Warned(0, "SIGUSR1"), m.Heard("SIGUSR1"), m.Returned(0))
        group.reap()
        group.wait(group.decisions[-1].delay_s)
    assert (group.decisions[-1].verdict, group.news[-1]) == (Verdict.REPEATED, e.GroupEnded())


def test_a_hang_after_a_warning_is_the_preemption_too():
    group = Group(hang_timeout_s=30.0)
    group.send(m.Warned(0, "SIGTERM"))
    group.wait(30)
    group.send(STACKS)
    group.wait(PREEMPTION_NOTICE_S)
    assert [decision.spent for decision in group.decisions] == [Spent(preemptions=1)]


# Keeping in step.


def test_a_checkpoint_waits_for_every_rank_and_has_rank_zero_s_metrics():
    group = Group()
    group.send(*(report(0, number, loss=number) for number in (1, 2, 3)), report(1, 1))
    saving = report(1, 2, shard=SHARD, validate=True, loss=9)
    draft, commit, reply = group.send(saving, m.AwaitCommits(1))
    assert draft == m.Draft(commit)
    assert (commit.row.metrics, commit.shards) == ({"loss": 2}, (SHARD,))
    assert commit.validation is not None
    assert reply == m.Reply((1,), m.Answer(latest="checkpoints/c0"))


def test_a_background_copy_holds_back_later_checkpoints():
    group = Group(workers=1)
    (draft,) = group.report(1, shard=SLOW_SHARD) + group.report(2, shard=SHARD)
    assert (type(draft), draft.commit.row.report) == (m.Draft, 1)
    assert [commit.row.report for commit in group.send(m.Staged(0, 1))] == [1, 2]


def test_gathered_values_come_in_rank_order():
    out = Group().send(m.Join(1, m.Op.ALL_GATHER, b"b"), m.Join(0, m.Op.ALL_GATHER, b"a"))
    assert out == [m.Reply((0, 1), m.Answer((b"a", b"b")))]


def test_a_late_answer_is_not_taken_for_that_to_another_question():
    group = Group(workers=1, judged=True)
    group.report(1)
    group.join(m.Op.VERDICT)
    assert group.send(i.ListCheckpoints(0, (), question=1)) == []
    assert group.send(i.Proceed(0)) == []
    assert group.send(i.Proceed(1)) == [m.Reply((0,), m.Answer())]
    assert group.send(m.AskCheckpoints(0, validated=True), i.Proceed(1)) == []


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (
            [report(0, 1), m.Returned(1)],
            "the ranks disagree on the number of reports: rank 0 made 1 report, rank 1 made 0",
        ),
        (
            [m.Join(0, m.Op.BARRIER), m.Join(1, m.Op.ALL_GATHER)],
            "barrier() was called by rank 0, but all_gather() by rank 1",
        ),
        (
            [m.Join(0, m.Op.BARRIER), m.Returned(1)],
            "barrier() was called by rank 0, but rank 1 returned",
        ),
        (
            [report(0, 1, shard=SHARD), m.AwaitCommits(0), m.Join(1, m.Op.BARRIER)],
            "rank 1 went on to barrier()",
        ),
        (
            [report(0, 1, shard=SHARD), report(1, 1), *(report(n, 2, shard=SHARD) for n in (0, 1))],
            "the shards of report 2 don't match: rank 0 made 2 checkpoints, rank 1 made 1",
        ),
        (
            [report(0, 1, validate=True), report(1, 1)],
            "report 1 asks for validation, but no rank gave a checkpoint",
        ),
        (
            [report(0, 1, shard=replace(SHARD, external=True)), report(1, 1, shard=SHARD)],
            "the shards of report 1 can't be merged",
        ),
    ],
)
def test_a_disagreement_that_can_be_proved_is_an_error(events, message):
    group = Group()
    group.send(*events)
    assert message in say(group.failures[0].cause.message)
    assert group.decisions[0].verdict is Verdict.NOT_RETRIED


def test_a_disagreement_that_cannot_be_proved_gets_a_warning():
    group = Group()
    group.send(report(0, 1, shard=SHARD), m.AwaitCommits(0))
    group.wait(UNEVEN_WARNING_S)
    assert group.warnings[0].startswith("rank 0 made 1 report, rank 1 made 0 reports")
    assert group.failures == []


def test_a_rank_that_is_behind_but_moving_gets_no_warning():
    group = Group()
    group.send(*(report(0, number) for number in range(1, 10)))
    for number in range(1, 10):
        group.wait(UNEVEN_WARNING_S - 1)
        group.send(report(1, number))
    assert group.warnings == []


def test_a_change_in_who_contributes_files_gets_a_warning():
    group = Group()
    group.report(1, shard=SHARD)
    group.send(report(0, 2, shard=SHARD), report(1, 2))
    assert "has files from rank 0, but the last had them from ranks 0, 1" in group.warnings[0]


def test_nothing_is_committed_after_a_write_fails():
    group = Group()
    group.send(m.WriteFailed(DISK_FULL))
    assert (group.report(1, shard=SHARD), group.failures[0].cause) == ([], DISK_FULL)
