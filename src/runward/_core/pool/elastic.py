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
        self._policy, self._now = policy, -math.inf
        self._losses, self._lost_at = 0, -math.inf
        self._grow_at = self._refill_at = -math.inf
        """No request is made before these: for a group that trains, and for one that can't."""
        self._short_since = self._largest = math.inf
        """The second is the most workers that a further request may be for."""
        self._whole_need: Resources | None = None
        self._grants: dict[AllocationMachine, Grants] = {}

    @property
    def deadline(self) -> float:
        times = self._grow_at, self._refill_at, self._short_since + PATIENCE_S
        return min((time for time in times if time > self._now), default=math.inf)

    def note_loss(self, now: float, *, may_recur: bool = False) -> None:
        """The first loss in a while is made up for at once, unless it `may_recur`."""
        self._losses = self._losses + 1 if now - self._lost_at < FORGET_S else 1
        self._lost_at, waits = now, self._losses - (not may_recur)
        self._grow_at = now + AFTER_LOSSES.delay_s(waits, Random(0)) if waits else now

    def note_refusal(self, now: float, workers: int, step: int) -> bool:
        """Returns whether that was the smallest request that can be made."""
        if self._short_since < math.inf:
            self._refill_at = now + RETRY_S
        elif workers > step:
            self._largest = max(1, workers // step // 2) * step
            return False
        self.note_loss(now, may_recur=True)
        return True

    def tick(self, now: float, members: Sequence[AllocationMachine], *, is_waiting: bool) -> None:
        up = list(filter(_is_up, members))
        is_short = is_waiting and up and not any(each.workloads for each in up)
        self._now, self._short_since = now, min(self._short_since, now) if is_short else math.inf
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
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine]
    ) -> list[AllocationMachine]:
        """The allocations that the pool is to give back itself."""
        if self._now >= self._short_since + PATIENCE_S:
            return list(members)
        coming = [each for each in members if not _is_up(each)]
        if group.allocation is None and len(coming) == len(members):  # Only a fresh start will do.
            return [each for each in coming if not is_first_request(each, group)]
        kept_off = {*self._held(members), *run.spent.bad_nodes}
        if stale := [each for each in coming if not {*each.exclude} <= kept_off]:
            return stale
        is_spare = coming and -self._missing(group, run, members) >= coming[-1].need.workers
        return coming[-1:] if is_spare else []

    def request(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine], jobs: float
    ) -> tuple[int, tuple[str, ...]]:
        """How many workers to ask for now, and the nodes that won't do. `jobs` more are allowed.

        The first request holds the fewest, so that no node waits for others in the queue.
        """
        need, step = group.need, group.order.spec.sizes.step
        if not members:
            return need.workers if self._policy.is_fixed else need.fewest, ()
        if self._policy.is_fixed:
            return 0, ()
        if group.allocation is None:
            lacking = need.fewest - sum(self._room(each) for each in members)
            return max(0, lacking) * (self._now >= self._refill_at), self._held(members)
        missing = self._missing(group, run, members)
        if missing <= 0 or jobs < 1 or self._now < self._grow_at or self._awaits_last(members):
            return 0, ()
        share = max(1, math.ceil(missing / step / jobs)) * step
        return int(min(share, self._largest)), (*self._held(members), *run.spent.bad_nodes)

    def _awaits_last(self, members: Sequence[AllocationMachine]) -> bool:
        """Which nodes a request must leave out is known only once the last has been met."""
        up = sum(map(_is_up, members))
        if self._policy.per_node:
            return up < len(members)
        return self._policy.grows_slowly and len(members) - up >= up

    def _held(self, members: Sequence[AllocationMachine]) -> tuple[str, ...]:
        """The nodes that have all the workers that a node is to have."""
        names = (name for each in members for name in _names_alive(each))
        return tuple(names) if self._policy.per_node else ()

    def _missing(
        self, group: m.Workload, run: History, members: Sequence[AllocationMachine]
    ) -> int:
        wanted = run.size_wanted or group.need.workers
        if (attempt := run.open_attempt) and attempt.keeps_size:
            wanted = attempt.size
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


def is_first_request(allocation: AllocationMachine, group: m.Workload) -> bool:
    return allocation.need.workers == group.need.fewest and not allocation.exclude


def _is_up(allocation: AllocationMachine) -> bool:
    return allocation.state is AllocationState.UP


def _names_alive(allocation: AllocationMachine) -> list[str]:
    return [name for at, name in enumerate(allocation.names) if at not in allocation.lost]
