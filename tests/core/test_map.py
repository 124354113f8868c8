"""A map's queue and machine, and the first seeds of `make chaos ARGS=map-simulation`."""

from itertools import pairwise
from random import Random

import pytest

from runward._core.children.map import GIVE_UP_AFTER
from runward._core.task_queue import MAX_SUSPECTS, TaskQueue, positions
from runward._failures.classify import death
from runward._model import tasks as t
from runward._model.exit_codes import Exit
from runward._model.reasons import Why, is_for
from runward._model.states import State
from runward._worker.mapping.worker import BATCH_S, MAX_BATCH, next_count
from tests.core.agent import Machine
from tests.core.cluster import Cluster
from tests.core.kit import BUG, KILLED, only
from tests.core.maps import MapWorld, map_of, simulate_map


def world_of(tasks, workers, backend=Machine, seed=0):
    return MapWorld(map_of(len(tasks), max_concurrent=workers), tasks, Random(seed), backend)


def batches_in(world):
    lines = [line for _, line in world.task_log.lines]
    return [list(positions(given.ranges)) for given in only(t.Given, lines)]


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_the_promises_hold(first):
    for seed in range(first, first + 50):
        print("seed", seed)
        assert simulate_map(seed).root.is_terminal


def test_a_seed_replays_exactly():
    for seed in range(10):
        assert simulate_map(seed).journal.lines == simulate_map(seed).journal.lines


@pytest.mark.parametrize(("task_s", "fitting"), [(1e-7, MAX_BATCH), (BATCH_S / 64, 64), (60.0, 1)])
def test_batches_size_themselves(task_s, fitting):
    counts = [1]
    for _ in range(10):
        counts.append(next_count(counts[-1], counts[-1], counts[-1] * task_s))
    assert counts == [min(4**turn, fitting) for turn in range(11)]
    assert next_count(fitting, fitting, fitting * 60.0) == 1


def test_batches_shrink_towards_the_end():
    world = world_of(["ok"] * 2000, workers=2)
    world.finish()
    sizes = list(map(len, batches_in(world)))
    assert (sizes[0], sizes[-1], sum(sizes)) == (1, 1, 2000)
    assert max(sizes) > 50
    assert all(size <= (sum(sizes[at:]) + 3) // 4 for at, size in enumerate(sizes))


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_task_strands_no_others(seed):
    world = world_of(["ok"] * 50 + ["hangs"] + ["ok"] * 50, 2, Cluster, seed)
    world.settle(until=lambda: len(world.task_log.done) == 100)
    assert not world.task_log.failed
    assert not any(worker.last_failed for worker in world.tree.workers.values())
    world.finish()
    assert [(at, x.kind) for at, x in world.task_log.failed.items()] == [
        (50, Why.TASK_OUTLASTS_JOBS)
    ]


def test_it_stops_if_the_first_twenty_fail_alike():
    world = world_of(["raises"] * 1000, workers=1)
    world.finish()
    assert is_for(world.root.outcome.message, Why.TASKS_FAILED_ALIKE)
    assert GIVE_UP_AFTER <= len(world.task_log.failed) < 200


@pytest.mark.parametrize("first", ["ok", "kills"])
def test_it_goes_on_if_one_of_them_differs(first):
    world = world_of([first] + ["raises"] * 100, workers=1)
    world.finish()
    assert len(world.task_log.done) + len(world.task_log.failed) == 101


@pytest.mark.parametrize("fault", [KILLED, death(-9, "", "", out_of_memory=True)])
@pytest.mark.parametrize("seed", range(5))
def test_many_tasks_that_kill_their_workers_fail_alone(fault, seed):
    world = world_of(["kills", "kills", "ok"] * 6, workers=6, seed=seed)
    world.death = fault
    world.finish()
    assert world.root.outcome.status == Exit.TASKS_FAILED
    assert world.task_log.done == {*range(2, 18, 3)}


def test_it_ends_if_workers_keep_dying_before_any_task():
    world = world_of(["ok"] * 5, workers=2)
    world.settle(until=lambda: world.suffer("kill"))
    assert (world.root.state, world.root.outcome.status) == (State.ERRORED, Exit.WORKER_LOST)
    assert not world.task_log.failed


@pytest.mark.parametrize("backend", [Machine, Cluster])
@pytest.mark.parametrize("seed", range(4))
def test_it_ends_if_its_controller_is_killed_as_its_last_worker_ends(backend, seed):
    world = world_of(["ok"] * 3, 1, backend, seed)
    world.settle(until=lambda: any(worker.outcome for worker in world.tree.workers.values()))
    world.journal.flushed = world.journal.written
    world.suffer("kill_controller")
    world.finish()
    assert world.root.state is State.FINISHED


def test_a_suspect_goes_in_a_small_batch_and_the_next_time_alone():
    queue = TaskQueue(200)
    queue.apply(t.Struck(((0, 200),)))
    queue.apply(t.Struck(((2, 4),)))
    queue.open(lambda _: False)
    starts = [0, 2, 3, 4, 4 + MAX_SUSPECTS, 4 + 2 * MAX_SUSPECTS]
    assert [queue.take(1000) for _ in range(5)] == [(each,) for each in pairwise(starts)]


def test_earlier_failures_are_tried_again_last():
    queue, failure = TaskQueue(4), t.TaskFailure(0, "0", "bug", BUG.summary)
    queue.apply(t.Recorded(None, t.Chunk(((0, 2),), failures=(failure,))), is_current=False)
    queue.open(lambda source: False)
    assert (queue.done, queue.failed, list(positions(queue.take(10)))) == (1, 0, [2, 3, 0])
