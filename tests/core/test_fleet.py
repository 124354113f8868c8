"""Which allocations are asked for, who goes into which, and how large a job is."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from runward._core import instructions as i
from runward._core.pool.messages import Acquire, Release, Workload
from runward._core.pool.placement import Node, NodeResources, lay_out, seat
from runward._core.pool.policy import PoolPolicy
from runward._core.pool.pool import AllocationPool, Seat, TurnAway
from runward._model.retry import Spent
from runward._model.spec import Resources, ValidationSpec
from tests.core.kit import manifest, only, training

SWEEP = PoolPolicy(is_shared=True, limit=4, linger_s=30.0)
TRAINING = PoolPolicy(has_guests=False, limit=4, linger_s=30.0)
ONE_CORE = Resources(cpus=1)
_tickets = itertools.count()


def wait_for_room(fleet, need=ONE_CORE, *, validation=None):
    spec = replace(training(validation=ValidationSpec("v", resources=need)), resources=need)
    if validation is None:
        order = i.StartGroup(spec, 1, Spent(), None, 0)
    else:
        order = i.StartValidation(spec, manifest(validation))
    tenant = Workload(next(_tickets), "run", order)
    fleet.waiting[tenant.ticket] = tenant
    return tenant


def take_request(fleet, *nodes, up=False):
    """The backend's answer to the one request that the fleet makes now."""
    (acquire,) = only(Acquire, fleet.plan(0.0))
    acquire.allocation.size(nodes)
    acquire.allocation.is_asked, acquire.allocation.is_up = True, up
    return acquire.allocation


def test_a_training_group_is_seated_before_its_job_is_up_and_gives_it_back_at_once():
    fleet = AllocationPool(TRAINING)
    group = wait_for_room(fleet, Resources(4))
    job = take_request(fleet, Node(2), Node(2))
    assert fleet.plan(0.0) == [Seat(group)]
    assert [len(grant.gpus) for grant in group.grants.values()] == [2, 2]
    fleet.remove(group)
    assert fleet.plan(0.0) == [Release(job)]


def test_validations_share_a_job_of_their_own_which_lingers():
    fleet = AllocationPool(TRAINING)
    wait_for_room(fleet)
    take_request(fleet, Node(8), up=True)
    first = wait_for_room(fleet, validation=0)
    job = take_request(fleet, Node(1), up=True)
    assert fleet.plan(0.0) == [Seat(first)]
    fleet.remove(first)
    assert fleet.plan(1.0) == []
    second = wait_for_room(fleet, validation=1)
    assert fleet.plan(20.0) == [Seat(second)]
    assert first.allocation is second.allocation is job
    fleet.remove(second)
    assert fleet.plan(21.0) == []
    assert fleet.plan(fleet.deadline) == [Release(job)]


@pytest.mark.parametrize(("appetite", "jobs"), [(1, 1), (8, 1), (9, 2), (200, 4)])
def test_a_sweep_asks_for_what_it_has_work_for_one_job_at_a_time(appetite, jobs):
    fleet = AllocationPool(SWEEP)
    fleet.appetite = appetite
    wait_for_room(fleet)
    for _ in range(jobs):
        (acquire,) = fleet.plan(0.0)
        assert fleet.plan(0.0) == []
        acquire.allocation.size([Node(8)])
        acquire.allocation.is_asked = True
    assert fleet.plan(0.0) == []


def test_a_trial_goes_to_whichever_job_is_up_first():
    fleet = AllocationPool(SWEEP)
    fleet.appetite = 2
    trial = wait_for_room(fleet)
    take_request(fleet, Node(1))
    second = take_request(fleet, Node(1), up=True)
    assert fleet.plan(0.0) == [Seat(trial)]
    assert trial.allocation is second


def test_a_full_queue_is_waited_for_only_by_the_first_job():
    fleet = AllocationPool(SWEEP)
    fleet.appetite = 200
    wait_for_room(fleet)
    first = take_request(fleet, Node(8))
    assert not fleet.meet_full_queue(first)
    (acquire,) = fleet.plan(0.0)
    assert fleet.meet_full_queue(acquire.allocation)
    assert fleet.plan(0.0) == [Release(acquire.allocation)]
    del fleet.allocations[acquire.allocation.name]
    assert fleet.plan(0.0) == []


def test_a_large_trial_is_not_overtaken_but_a_validation_may_pass_it():
    fleet = AllocationPool(PoolPolicy(is_given=True, is_shared=True, limit=1, linger_s=math.inf))
    wait_for_room(fleet)
    take_request(fleet, Node(2), up=True)
    fleet.plan(0.0)
    wait_for_room(fleet, Resources(2, cpus=1))
    wait_for_room(fleet)
    validation = wait_for_room(fleet, validation=0)
    assert fleet.plan(0.0) == [Seat(validation)]


def test_a_group_that_a_given_allocation_can_never_hold_is_turned_away():
    fleet = AllocationPool(PoolPolicy(is_given=True, limit=1, linger_s=math.inf))
    group = wait_for_room(fleet, Resources(3, gpus=1))
    take_request(fleet, Node(4, 1), Node(4, 1), up=True)
    assert fleet.plan(0.0) == [TurnAway(group, (Node(4, 1), Node(4, 1)))]


@pytest.mark.parametrize(
    ("need", "groups", "kinds", "per_node", "expected"),
    [
        (Resources(2), 1, [Node(8)] * 2, None, [Node(2)]),
        (Resources(12), 1, [Node(8)] * 2, None, [Node(6)] * 2),
        (Resources(4, gpus=1), 1, [Node(8, 2)] * 2, None, [Node(2, 2)] * 2),
        (Resources(4, gpus=0.5), 1, [Node(8, 2)] * 2, None, [Node(4, 2)]),
        (Resources(2, memory_mb=6000), 1, [Node(8, 0, 8000)] * 2, None, [Node(1, 0, 6000)] * 2),
        (Resources(12, gpus=1), 1, [Node(64, 8), *[Node(32, 4)] * 3], None, [Node(4, 4)] * 3),
        (Resources(2), 1, [], 1, [Node(1)] * 2),
        (Resources(3, cpus=1), 200, [Node(8)], None, [Node(6)]),
        (Resources(1, cpus=1), 200, [], None, [Node(1)]),
        (Resources(2, gpus=1), 1, [Node(8)], None, [Node(2, 2)]),
    ],
)
def test_a_job_has_as_few_nodes_as_hold_its_group(need, groups, kinds, per_node, expected):
    assert list(lay_out(need, groups, kinds, per_node)) == expected


needs = st.builds(
    Resources,
    workers=st.integers(1, 20),
    cpus=st.sampled_from([None, 0, 0.5, 1, 3]),
    gpus=st.sampled_from([0, 0.25, 0.6, 1, 2]),
)


@given(needs, st.integers(1, 4), st.none() | st.integers(1, 4), st.booleans())
def test_a_group_fits_the_job_that_was_laid_out_for_it(need, groups, per_node, spread):
    nodes = lay_out(need, groups, [Node(16, 4)] * 12, per_node)
    grants = seat([NodeResources(node) for node in nodes], need, per_node, spread=spread)
    assert sum(len(grant.gpus) for grant in grants.values()) == need.workers
    for at, grant in grants.items():
        assert len(grant.gpus) <= (per_node or need.workers)
        used = [gpu for own in grant.gpus for gpu in own]
        assert len(used) == len(grant.gpus) * math.ceil(need.gpus)
        assert all(used.count(gpu) * min(need.gpus, 1) <= 1 for gpu in used)
        assert grant.cpus <= nodes[at].cpus
