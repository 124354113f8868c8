import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward._core.pool.placement import (
    MAX_PROCESSES,
    Node,
    NodeResources,
    gpus_needed,
    threads_for,
)
from runward._model.spec import Resources

ONE_CORE = Resources(cpus=1)


def gpu_share(share, workers=1):
    return Resources(workers, cpus=0, gpus=share)


def fill(pool, need):
    return list(iter(lambda: pool.take_for_group(need), None))


@pytest.mark.parametrize(
    ("need", "threads"),
    [(Resources(3), 2), (Resources(20), 1), (Resources(cpus=0.5), 1), (Resources(cpus=99), 8)],
)
def test_a_process_gets_its_share_of_threads(need, threads):
    assert threads_for(need, cores=8) == threads


@pytest.mark.parametrize(
    ("share", "workers", "gpus"), [(0, 4, 0), (2, 3, 6), (0.5, 3, 2), (0.1, 10, 1), (0.6, 3, 3)]
)
def test_a_share_of_a_gpu_is_never_split_between_two(share, workers, gpus):
    assert gpus_needed(gpu_share(share, workers)) == gpus


def test_a_group_waits_until_cores_are_given_back():
    pool = NodeResources(Node(2))
    first, _ = fill(pool, ONE_CORE)
    assert not pool.has_room
    pool.give_back(first, group=True)
    assert len(fill(pool, ONE_CORE)) == 1


def test_a_group_larger_than_the_machine_runs_alone():
    pool, large = NodeResources(Node(2)), Resources(workers=4, cpus=1)
    small = pool.take_for_group(ONE_CORE)
    assert pool.take_for_group(large) is None
    pool.give_back(small, group=True)
    assert pool.take_for_group(large).threads == 1
    assert pool.take_for_group(ONE_CORE) is None


def test_groups_that_ask_for_no_cores_are_still_limited():
    assert len(fill(NodeResources(Node(2)), Resources(cpus=0))) == MAX_PROCESSES


def test_ten_tenths_fit_on_one_gpu_before_the_next_is_touched():
    grants = fill(NodeResources(Node(2, 2)), gpu_share(0.1))
    assert [grant.visible for grant in grants] == [[0]] * 10 + [[1]] * 10


def test_a_validation_never_waits_and_new_groups_wait_for_it():
    pool = NodeResources(Node(2))
    first, _ = fill(pool, ONE_CORE)
    assert pool.take_for_validation(Resources(), beside=ONE_CORE).threads == 1
    pool.give_back(first, group=True)
    assert pool.take_for_group(ONE_CORE) is None


def test_a_validation_that_must_share_takes_the_emptiest_gpu():
    pool = NodeResources(Node(2, 2))
    pool.take_for_group(gpu_share(1))
    pool.take_for_group(gpu_share(0.5))
    assert pool.take_for_validation(gpu_share(1), beside=ONE_CORE).visible == [1]


@given(st.sampled_from([0.25, 0.5, 1, 2]), st.integers(1, 4), st.integers(0, 6))
def test_a_group_squeezed_in_beside_validations_does_not_crowd_itself(share, workers, validations):
    need = gpu_share(share, workers)
    pool = NodeResources(Node(2, gpus_needed(need)))
    for _ in range(validations):
        pool.take_for_validation(gpu_share(1), beside=need)
    used = [gpu for own in pool.take_for_group(need).gpus for gpu in own]
    assert max(map(used.count, used)) * min(share, 1) <= 1


def test_groups_share_a_node_only_as_far_as_its_memory_goes():
    pool, need = NodeResources(Node(8, memory_mb=10_000)), Resources(cpus=1, memory_mb=4000)
    first, _ = fill(pool, need)
    assert pool.room_for(need) == 0
    assert pool.room_for(ONE_CORE) == 6
    pool.give_back(first, group=True)
    assert len(fill(pool, need)) == 1
