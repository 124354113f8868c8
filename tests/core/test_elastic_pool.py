"""Which allocations the pool asks for, keeps and gives back for an elastic group."""

import math

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.pool import messages as m
from runward._core.pool.elastic import PATIENCE_S
from runward._core.pool.faults import TOO_FEW_LEFT, VACATED
from runward._core.pool.placement import Node
from runward._core.pool.policy import PoolPolicy
from runward._core.pool.pool import AllocationPool
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.retry import Spent
from runward._model.spec import ValidationSpec
from tests.core.kit import manifest, only, training

SCHEDULER = PoolPolicy(colocates_validations=False, max_allocations=4, linger_s=30, per_node=1)


class Pool(AllocationPool):
    """Its first allocation, for the fewest, is up, and the group has been sent to it."""

    def __init__(self, policy, fewest, most, **given):
        spec = training(most, backend={"type": "batch", "workers_per_node": 1}, **given)
        self.spec, tree = replace(spec, resources=replace(spec.resources, fewest=fewest)), RunTree()
        tree.apply(r.Entry(r.ROOT, 0.0, r.Opened(self.spec)))
        super().__init__(policy, tree)
        self.start_group(0)
        self.plan(0)
        nodes, names = (Node(4),) * fewest, tuple(f"n{n + 1}" for n in range(fewest))
        for event in m.Connected(nodes), m.Accepted(), m.AgentsUp(nodes, names, (names[0], 1)):
            self.handle("job_001", event, 0)

    def start_group(self, now):
        self.order(r.ROOT, i.StartGroup(self.spec, 1, Spent(), None, 0), now)

    def lose_second_node(self, now):
        self.handle("job_001", m.NodeGone(1), now)
        ended = e.FromGroup(1, e.GroupEnded())
        self.handle("job_001", m.WorkloadNews(self.workloads[r.ROOT, None].ticket, ended), now)
        self.start_group(now)

    def asks(self, now):
        return [(each.need.workers, each.exclude) for each in only(m.Acquire, self.plan(now))]


def test_a_queued_job_that_keeps_off_a_node_is_replaced_once_the_run_has_lost_that_node():
    pool = Pool(SCHEDULER, 1, 2)
    assert pool.asks(1) == [(1, ("n1",))]
    pool.handle("job_002", m.Accepted(), 1)
    pool.handle("job_001", m.Gone(OUT_OF_TIME), 3600)
    pool.start_group(3600)
    assert pool.asks(3600) == [(1, ())]
    assert not pool.allocations["job_002"].is_open


def test_time_limits_do_not_count_as_losses_that_put_off_growth():
    pool, vacated = (
        Pool(SCHEDULER, 1, 2),
        Fault(Kind.USER, Exit.NONZERO_EXIT, "", exit_code=VACATED),
    )
    for now in range(1, 6):
        (request,) = only(m.Acquire, pool.plan(now))
        for event in (
            m.AgentsUp((Node(4),), ("n2",), ("n2", 1)),
            m.AgentsLeaving(at_time_limit=True),
            m.Gone(vacated, is_exit=True),
        ):
            pool.handle(request.allocation, event, now)
    assert pool.asks(6) == [(1, ("n1",))]


def test_a_request_that_is_refused_is_halved():
    pool, asked = Pool(SCHEDULER, 1, 16), []
    for _ in range(3):
        (request,) = only(m.Acquire, pool.plan(1))
        asked.append(request.need.workers)
        pool.handle(request.allocation, m.Gone(Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, "x")), 1)
    assert asked == [5, 2, 1]
    assert pool.asks(2) == []


def test_a_job_of_the_users_that_is_left_with_too_few_nodes_ends_the_group():
    pool = Pool(PoolPolicy(is_fixed=True, max_allocations=1, linger_s=math.inf, per_node=1), 2, 4)
    pool.plan(1)
    pool.lose_second_node(10)
    assert e.GroupLost(TOO_FEW_LEFT) in [each.event for each in only(i.Post, pool.plan(10))]


def test_too_few_nodes_are_kept_while_a_validation_runs_on_them():
    policy = replace(SCHEDULER, colocates_validations=True)
    pool = Pool(policy, 2, 4, validation=ValidationSpec("validate"))
    pool.plan(1)
    pool.handle("job_002", m.Accepted(), 1)
    pool.order(r.ROOT, i.StartValidation(pool.spec, manifest(0)), 2)
    pool.plan(2)
    pool.lose_second_node(10)
    pool.plan(10)
    pool.plan(11 + PATIENCE_S)
    assert pool.allocations["job_001"].is_open
    assert pool.workloads[r.ROOT, 0].allocation == "job_001"
