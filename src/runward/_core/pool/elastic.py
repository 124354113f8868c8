"""The allocations of an elastic group: which to ask for, to start in, to join, and to give back.

The group starts in one allocation, its home. The others are guests, whose agents offer their nodes
to the home's lead agent. That agent decides which nodes to use, and lets the other guests go.
"""

import math
from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from runward._core import instructions as i
from runward._core.history import History
from runward._core.pool import messages as m
from runward._core.pool.allocation import AllocationMachine, AllocationState
from runward._core.pool.placement import Grants, NodeResources, most_processes, place_group
from runward._core.pool.policy import PoolPolicy
from runward._model.retry import Backoff
from runward._model.spec import Resources

PATIENCE_S = 300.0
"""Too few nodes to train on are held this long. They may be what keeps the rest from coming."""
AFTER_LOSSES = Backoff(first_s=10.0, max_s=600.0)
"""From the second loss on, further nodes are asked for ever later, so that none can flap."""
FORGET_S, RETRY_S = 1800.0, 60.0


class ElasticPlanner:
    """`members` are always the open allocations that suit the group."""

    def __init__(self, policy: PoolPolicy) -> None:
        self._policy = policy
        self._losses, self._lost_at = 0, -math.inf
        self._ask_at = self._retry_at = self._short_since = math.inf
        self._whole_need: Resources | None = None
        self._grants: dict[AllocationMachine, Grants] = {}

    @property
    def deadline(self) -> float:
        return min(self._ask_at, self._retry_at, self._short_since + PATIENCE_S)

    def note_loss(self, now: float, *, was_refused: bool) -> None:
        """A group that can't train without further nodes waits only after a refusal."""
        if was_refused and self._short_since < math.inf:
            self._retry_at = now + RETRY_S
        self._losses = self._losses + 1 if now - self._lost_at < FORGET_S else 1
        self._lost_at, waits = now, self._losses - (not was_refused)
        self._ask_at = now + AFTER_LOSSES.delay_s(waits, Random(0)) if waits else math.inf

    def tick(self, now: float, members: Sequence[AllocationMachine], is_waiting: bool) -> None:
        self._ask_at = math.inf if now >= self._ask_at else self._ask_at
        self._retry_at = math.inf if now >= self._retry_at else self._retry_at
        is_short = is_waiting and any(map(_is_up, members))
        self._short_since = min(self._short_since, now) if is_short else math.inf
        self._grants = {each: self._grants[each] for each in members if each in self._grants}

    def place(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine]
    ) -> tuple[AllocationMachine, Grants] | None:
        """The home and its part of the group, once the fewest are there."""
        assert isinstance(group.order, i.StartGroup)
        self._whole_need = group.need if self._policy.is_fixed else None
        up, bad = list(filter(_is_up, members)), run.spent.bad_nodes
        if sum(self._room(each) for each in up) < group.need.fewest:
            return None
        home = max(reversed(up), key=lambda each: (self._room(each, bad) > 0, self._room(each) > 0))
        expected = sum(self._room(each, bad) for each in up)
        group.order = replace(group.order, wanted=run.size_wanted, expected=expected)
        home.joined = None
        return home, self._grants_in(home)

    def joins(
        self, group: m.Workload, home: AllocationMachine, members: Sequence[AllocationMachine]
    ) -> list[m.Send]:
        sends = []
        for guest in members if home.address and _is_up(home) else ():
            assert home.address is not None
            order = i.JoinGroup(home.name, home.address, guest.name)
            if guest is not home and _is_up(guest) and guest.joined != order:
                guest.joined, grants = order, self._grants_in(guest)
                offer = m.Workload(group.ticket, group.run, group.order, grants, guest.name)
                sends.append(m.Send(offer, order))
        return sends

    def surplus(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine], now: float
    ) -> list[AllocationMachine]:
        """The allocations that the pool is to give back itself."""
        coming = [each for each in members if not _is_up(each)]
        if group.allocation is None:
            is_hopeless = len(coming) == len(members) and all(
                each.need.workers < group.need.fewest for each in coming
            )
            return list(members) if is_hopeless or now >= self._short_since + PATIENCE_S else []
        missing = self._missing(group, run, members)
        return coming[-1:] if coming and -missing >= coming[-1].need.workers else []

    def request(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine], jobs: float
    ) -> tuple[int, tuple[str, ...]]:
        """How many workers to ask for now, and the nodes that won't do. `jobs` more are allowed.

        The first request holds the fewest, so that no node waits for others in the queue.
        """
        policy, coming = self._policy, [each for each in members if not _is_up(each)]
        held = [name for each in members for name in _names_alive(each)] if policy.per_node else []
        if policy.is_fixed or not members:
            return (
                0 if members else group.need.workers if policy.is_fixed else group.need.fewest
            ), ()
        if group.allocation is None:
            lacking = group.need.fewest - sum(self._room(each) for each in members)
            return (max(0, lacking) if self._retry_at == math.inf else 0), tuple(held)
        # Which nodes to leave out is known only once the last request has been met.
        most_coming = (
            1
            if policy.per_node
            else len(members) - len(coming)
            if policy.grows_slowly
            else jobs + len(coming)
        )
        missing, step = self._missing(group, run, members), group.order.spec.sizes.step
        if missing <= 0 or jobs < 1 or len(coming) >= most_coming or self._ask_at < math.inf:
            return 0, ()
        return max(1, math.ceil(missing / step / jobs)) * step, (*held, *run.spent.bad_nodes)

    def _missing(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine]
    ) -> int:
        wanted = run.size_wanted or group.need.workers
        return wanted - sum(self._room(each, run.spent.bad_nodes) for each in members)

    def _room(self, allocation: AllocationMachine, bad: Sequence[str] = ()) -> int:
        if not _is_up(allocation):
            return allocation.need.workers
        grants = self._grants_in(allocation).items()
        return sum(len(grant.gpus) for at, grant in grants if allocation.names[at] not in bad)

    def _grants_in(self, allocation: AllocationMachine) -> Grants:
        """As many workers as it was asked for or, if we didn't choose its size, as it holds."""
        if allocation not in self._grants:
            need, per_node = self._whole_need or allocation.need, self._policy.per_node
            nodes = [free.node for free in allocation.nodes]
            count = min(need.workers, sum(most_processes(nodes, need, per_node)))
            pools = list(map(NodeResources, nodes))
            grants = count and place_group(
                pools, replace(need, workers=count), per_node, spread=True
            )
            self._grants[allocation] = grants or {}
        return {
            at: each for at, each in self._grants[allocation].items() if at not in allocation.lost
        }


def _is_up(allocation: AllocationMachine) -> bool:
    return allocation.state is AllocationState.UP


def _names_alive(allocation: AllocationMachine) -> list[str]:
    return [name for at, name in enumerate(allocation.names) if at not in allocation.lost]
