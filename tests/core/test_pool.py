"""Which allocations are asked for, which workload goes into which, and how large a job is."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.pool import messages as m
from runward._core.pool.faults import too_large
from runward._core.pool.placement import Node, NodeResources, lay_out, place_group
from runward._core.pool.policy import PoolPolicy
from runward._core.pool.pool import AllocationPool
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.retry import Spent
from runward._model.spec import Resources, ValidationSpec
from tests.core.batch import FULL, job_spec
from tests.core.kit import manifest, only, training

SWEEP = PoolPolicy(is_shared=True, max_allocations=4, linger_s=30.0)
TRAINING = PoolPolicy(colocates_validations=False, max_allocations=4, linger_s=30.0)
FIXED = PoolPolicy(is_fixed=True, max_allocations=1, linger_s=math.inf)
ONE_CORE = Resources(cpus=1)


def new_pool(policy, demand=0):
    tree = RunTree()
    tree.apply(r.Entry(r.ROOT, 0.0, r.Opened(training())))
    pool = AllocationPool(policy, tree)
    pool.demand = demand
    return pool


def wait_for_room(pool, need=ONE_CORE, *, validation=None):
    spec = replace(training(validation=ValidationSpec("v", resources=need)), resources=need)
    if validation is None:
        order = i.StartGroup(spec, 1, Spent(), None, 0)
    else:
        order = i.StartValidation(spec, manifest(validation))
    run = f"run {len(pool.workloads)}"
    pool.order(run, order, 0.0)
    return pool.workloads[run, validation]


def accept(pool, name, *nodes, up=False):
    for event in (m.Connected(nodes), m.Accepted(), *[m.AgentsUp(nodes)] * up):
        pool.handle(name, event, 0.0)
    return name


def take_request(pool, *nodes, up=False):
    """The backend's answer to the one request that the pool makes now."""
    (acquire,) = only(m.Acquire, pool.plan(0.0))
    return accept(pool, acquire.allocation, *nodes, up=up)


def start(workload):
    return m.Send(workload, workload.order)


def end(pool, workload):
    """Returns the instruction that tells the workload's run."""
    news = e.FromGroup(1, e.GroupEnded()) if workload.is_group else e.ValidationGone(workload.index)
    pool.handle(workload.allocation, m.WorkloadNews(workload.ticket, news), 0.0)
    return i.Post(workload.run, news)


def meet_full_queue(pool, name):
    pool.handle(name, m.JobSeen(History(job_spec(), 0.0), (FULL,)), 0.0)


def test_a_training_group_is_placed_before_its_job_is_up_and_gives_it_back_at_once():
    pool = new_pool(TRAINING)
    group = wait_for_room(pool, Resources(4))
    job = take_request(pool, Node(2), Node(2))
    assert pool.plan(0.0) == [start(group)]
    assert [len(grant.gpus) for grant in group.grants.values()] == [2, 2]
    accept(pool, job, up=True)
    told = end(pool, group)
    assert pool.plan(0.0) == [told, m.Release(job)]


def test_validations_share_a_job_of_their_own_which_lingers():
    pool = new_pool(TRAINING)
    wait_for_room(pool)
    take_request(pool, Node(8), up=True)
    first = wait_for_room(pool, validation=0)
    job = take_request(pool, Node(1), up=True)
    assert pool.plan(0.0) == [start(first)]
    told = end(pool, first)
    assert pool.plan(1.0) == [told]
    second = wait_for_room(pool, validation=1)
    assert pool.plan(20.0) == [start(second)]
    assert first.allocation == second.allocation == job
    told = end(pool, second)
    assert pool.plan(21.0) == [told]
    assert pool.plan(pool.deadline) == [m.Release(job)]


@pytest.mark.parametrize(("demand", "jobs"), [(1, 1), (8, 1), (9, 2), (200, 4)])
def test_a_sweep_asks_for_what_it_has_work_for_one_job_at_a_time(demand, jobs):
    pool = new_pool(SWEEP, demand)
    wait_for_room(pool)
    for _ in range(jobs):
        (acquire,) = pool.plan(0.0)
        assert pool.plan(0.0) == []
        accept(pool, acquire.allocation, Node(8))
    assert pool.plan(0.0) == []


def test_a_trial_goes_to_whichever_job_is_up_first():
    pool = new_pool(SWEEP, demand=2)
    trial = wait_for_room(pool)
    take_request(pool, Node(1))
    second = take_request(pool, Node(1), up=True)
    assert pool.plan(0.0) == [start(trial)]
    assert trial.allocation == second


def test_a_full_queue_is_waited_for_only_by_the_first_job():
    pool = new_pool(SWEEP, demand=200)
    wait_for_room(pool)
    (first,) = pool.plan(0.0)
    meet_full_queue(pool, first.allocation)
    assert pool.plan(0.0) == []
    accept(pool, first.allocation, Node(8))
    (second,) = pool.plan(0.0)
    meet_full_queue(pool, second.allocation)
    assert pool.plan(0.0) == [m.Cancel(second.allocation)]
    pool.handle(second.allocation, m.Gone(), 0.0)
    assert pool.plan(0.0) == []


def test_a_large_trial_is_not_overtaken_but_a_validation_may_pass_it():
    pool = new_pool(replace(FIXED, is_shared=True))
    wait_for_room(pool)
    take_request(pool, Node(2), up=True)
    pool.plan(0.0)
    wait_for_room(pool, Resources(2, cpus=1))
    wait_for_room(pool)
    validation = wait_for_room(pool, validation=0)
    assert pool.plan(0.0) == [start(validation)]


def test_a_group_that_a_given_allocation_can_never_hold_is_turned_away():
    pool, need, nodes = new_pool(FIXED), Resources(3, gpus=1), (Node(4, 1), Node(4, 1))
    group = wait_for_room(pool, need)
    take_request(pool, *nodes, up=True)
    assert pool.plan(0.0) == [
        i.Post(r.ROOT, e.FailedOutright(too_large(need, nodes))),
        i.Post(group.run, e.GroupLost(None)),
    ]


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
    grants = place_group([NodeResources(node) for node in nodes], need, per_node, spread=spread)
    assert sum(len(grant.gpus) for grant in grants.values()) == need.workers
    for at, grant in grants.items():
        assert len(grant.gpus) <= (per_node or need.workers)
        used = [gpu for own in grant.gpus for gpu in own]
        assert len(used) == len(grant.gpus) * math.ceil(need.gpus)
        assert all(used.count(gpu) * min(need.gpus, 1) <= 1 for gpu in used)
        assert grant.cpus <= nodes[at].cpus


def test_a_validation_does_not_wait_for_a_larger_group_that_fills_its_allocation():
    pool = new_pool(replace(SWEEP, colocates_validations=False))
    wait_for_room(pool, Resources(workers=2, cpus=1))
    take_request(pool, Node(2), up=True)
    pool.plan(0.0)
    wait_for_room(pool, validation=0)
    assert len(only(m.Acquire, pool.plan(0.0))) == 1


def test_a_group_that_waits_for_a_larger_allocation_leaves_the_others_to_smaller_groups():
    pool = new_pool(replace(SWEEP, max_allocations=1))
    first = wait_for_room(pool)
    take_request(pool, Node(1), up=True)
    pool.plan(0.0)
    wait_for_room(pool, Resources(cpus=4))
    small = wait_for_room(pool)
    end(pool, first)
    assert only(m.Send, pool.plan(0.0)) == [start(small)]


def waiting_group(policy, validation_needs):
    """A group whose workers wait for a validation. Returns the pool and that validation."""
    pool = new_pool(policy)
    spec = training(validation=ValidationSpec("v", resources=validation_needs))
    pool.order(r.ROOT, i.StartGroup(spec, 1, Spent(), None, 0), 0.0)
    pool.plan(0.0)
    accept(pool, "job_001", Node(2), up=True)
    pool.plan(0.0)
    asked = e.FromGroup(1, e.CheckpointsWanted(0, True))
    pool.handle("job_001", m.WorkloadNews(pool.workloads[r.ROOT, None].ticket, asked), 0.0)
    pool.order(r.ROOT, i.StartValidation(spec, manifest(0)), 0.0)
    return pool, pool.workloads[r.ROOT, 0]


def test_a_validation_whose_job_stays_in_the_queue_joins_the_workers_that_wait_for_it():
    pool, validation = waiting_group(TRAINING, ONE_CORE)
    pool.plan(0.0)
    accept(pool, "job_002", Node(1))
    pool.plan(59.0)
    assert (validation.allocation, pool.deadline) == (None, 60.0)
    pool.plan(60.0)
    assert validation.allocation == "job_001"


def test_with_no_job_to_spare_a_validation_that_can_t_join_its_workers_fails():
    pool, _ = waiting_group(replace(TRAINING, max_allocations=1), Resources(gpus=1))
    *_, post = only(i.Post, pool.plan(0.0))
    assert isinstance(post.event, e.ValidationGone)
    assert post.event.fault.exit.name == "INVALID_RESOURCES"
