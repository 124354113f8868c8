"""When an elastic group grows, shrinks and leaves a slow node, and what its pool asks for."""

import pytest

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.retry import MAX_ELASTIC_LOSSES
from runward._model import records as r
from runward._model.retry import Verdict
from runward._present.reasons import say
from tests.core.kit import only
from tests.core.large_group import LargeGroup, Model


def reasons(group):
    return [say(each.reason) for each in only(r.Resizing, group.news)]


def test_nodes_that_come_together_cost_one_restart_and_no_step():
    group = LargeGroup(Model(12, 0.1), 1, 8)
    for node in (1, 2, 3):
        group.later(60 + node, group.join, node)
    group.run(200)
    assert group.sizes == [1, 4]
    assert reasons(group) == ["from 1 worker to 4, as nodes have joined"]
    assert group.steps_begun - group.step <= 1


def test_a_small_gain_waits_until_it_is_worth_the_restart():
    group = LargeGroup(Model(64, 1.0, start_s=10), 1, 64, nodes=30)
    group.later(100, group.join, 30)
    group.run(100 + 30 * 10 - 5)
    assert group.sizes == [30]
    group.run(30)
    assert group.sizes == [30, 31]


def test_losing_nodes_spends_no_budget():
    group = LargeGroup(Model(12, 0.1, is_rescued=True), 1, 8, nodes=8)
    for node in range(1, 8):
        group.later(100 * node, group.kill, node)
    group.run(900)
    assert group.sizes == [8, 7, 6, 5, 4, 3, 2, 1]
    assert {each.decision.spent.failures for each in only(r.AttemptFailed, group.news)} == {0}
    assert group.steps_begun - group.step <= 7 + 1


def test_nodes_that_never_last_until_a_save_end_the_run():
    group = LargeGroup(Model(12, 0.1), 1, 30, nodes=30)
    for node in range(1, 30):
        group.later(5 * node, group.kill, node)
    group.run(200)
    failures = only(r.AttemptFailed, group.news)
    assert (len(failures), failures[-1].decision.verdict) == (
        MAX_ELASTIC_LOSSES,
        Verdict.NODES_UNSTEADY,
    )


def test_with_too_few_left_the_group_goes_back_to_the_pool():
    group = LargeGroup(Model(12, 0.1), 2, 4, nodes=2)
    group.later(50, group.kill, 1)
    group.run(60)
    assert (group.sizes, group.news[-1]) == ([2], e.GroupEnded())


def test_guests_are_let_go_only_once_a_smaller_group_has_replaced_theirs():
    group = LargeGroup(Model(12, 1.0, save_s=20), 1, 4, nodes=4)
    group.later(50, group.feed, i.Resize(2))
    group.run(65)
    assert (group.sizes, group.let_go) == ([4], [])
    group.run(30)
    assert (group.sizes, group.let_go) == ([4, 2], [2, 3])


def test_a_paused_group_keeps_its_size_until_it_is_resumed():
    group = LargeGroup(Model(12, 0.1), 1, 4)
    group.later(20, group.feed, i.HoldRestarts(True))
    group.later(30, group.join, 1)
    group.run(300)
    assert group.sizes == [1]
    group.feed(i.HoldRestarts(False))
    group.run(60)
    assert group.sizes == [1, 2]


def test_a_guest_at_its_time_limit_costs_no_step():
    group = LargeGroup(Model(12, 0.1), 1, 4, nodes=3)
    group.later(50, group.feed, m.NodeLeaving(1, m.Vacate(90, None, 50, "SIGUSR1")))
    group.run(100)
    assert (group.sizes, group.let_go) == ([3, 2], [1])
    assert group.steps_begun - group.step <= 1


@pytest.mark.parametrize(
    ("micro_batches", "ratio", "fewest", "sizes"),
    [
        (12, 1.8, 1, [4, 3]),
        (12, 1.3, 1, [4]),  # Three ranks would take 1.33 times as long.
        (4, 1.8, 1, [4]),  # One of three would have two batches.
        (12, 3.0, 4, [4]),
    ],
)
def test_a_slow_node_is_left_if_that_is_faster(micro_batches, ratio, fewest, sizes):
    group = LargeGroup(Model(micro_batches, 0.1, slow={2: ratio}), fewest, 5, nodes=4)
    group.run(600)
    assert group.sizes == sizes
    if len(sizes) > 1:
        assert reasons(group) == ["from 4 workers to 3, as it is faster without n2"]
        assert group.let_go == [2]


def test_a_group_that_can_not_be_rescued_saves_more_often_once_it_has_lost_nodes():
    group = LargeGroup(Model(8, 1.0), 1, 8, nodes=8)

    def saves_in(seconds):
        before = len(only(r.CheckpointCommitted, group.news))
        group.run(seconds)
        return len(only(r.CheckpointCommitted, group.news)) - before

    calm = saves_in(1000)
    group.kill(1)
    assert saves_in(1000) > 5 * calm > 0
