"""The allocations of an elastic group: which to ask for, to start in, to join, and to give back.

The group starts in one allocation, its home. The others are guests, whose agents offer their nodes
to the home's lead agent. That agent decides which nodes to use, and lets the other guests go.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.pool import messages as m
from runward._core.pool.allocation import AllocationMachine, AllocationState
from runward._core.pool.faults import would_recur
from runward._core.pool.placement import Grants, NodeResources, most_processes, place_group
from runward._core.pool.policy import PoolPolicy
from runward._core.tree import RunTree
from runward._model.faults import Fault
from runward._model.reasons import Why
from runward._model.records import ROOT
from runward._model.retry import Backoff
from runward._model.spec import Resources

PATIENCE_S = 300.0
"""Too few nodes to train on are held this long. They may be what keeps the rest from coming."""
AFTER_LOSSES = Backoff(first_s=10.0, max_s=600.0)
"""From the second loss on, further nodes are asked for ever later, so that none can flap."""
FORGET_S, RETRY_S = 1800.0, 60.0


class ElasticPlanner:
    """`members` are always the open allocations that suit the group."""

    def __init__(self, policy: PoolPolicy, tree: RunTree) -> None:
        self._policy, self._tree, self._now = policy, tree, -math.inf
        self._has_told_of_refusal = False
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

    def members(
        self, group: m.Workload | None, allocations: Iterable[AllocationMachine]
    ) -> list[AllocationMachine]:
        return [x for x in allocations if group and x.is_open and self._policy.suits(x, group)]

    def note_up(self, allocation: AllocationMachine, names: Iterable[str], now: float) -> None:
        if allocation.is_elastic and {*names} <= {*self._tree.root.spent.bad_nodes}:
            self._note_loss(now, may_recur=True)

    def lose_guest(self, guest: AllocationMachine, home: str, now: float) -> None:
        if guest.is_open and guest.joined and guest.joined.home == home:
            self._note_loss(now)
            guest.cancel()

    def note_gone(
        self, gone: AllocationMachine, fault: Fault | None, group: m.Workload | None, now: float
    ) -> list[i.Post]:
        """A group that trains is told once that the scheduler won't let it grow."""
        is_planned = gone.is_released or gone.is_out_of_time
        if not (fault and gone.is_elastic) or is_planned or fault.is_time_limit:
            return []
        if not (would_recur(fault) and group):
            self._note_loss(now)
            return []
        is_final = self._note_refusal(now, gone.need.workers, group.order.spec.sizes.step)
        if not (is_final and is_further(gone, group)) or self._has_told_of_refusal:
            return []
        self._has_told_of_refusal = True
        return [i.Post(ROOT, e.Noticed(Why.NOT_GROWN(fault.summary)))]

    def tick(
        self, now: float, group: m.Workload | None, members: Sequence[AllocationMachine]
    ) -> None:
        up, is_waiting = list(filter(_is_up, members)), group and group.allocation is None
        is_short = is_waiting and up and not any(each.workloads for each in up)
        self._now, self._short_since = now, min(self._short_since, now) if is_short else math.inf
        self._grants = {each: self._grants[each] for each in members if each in self._grants}

    def place(
        self, group: m.Workload, members: Sequence[AllocationMachine]
    ) -> tuple[AllocationMachine, Grants] | None:
        """The home of a group that waits, and the room taken in it, once the fewest are there."""
        if group.allocation is not None:
            return None
        assert isinstance(group.order, i.StartGroup)
        self._whole_need = group.need if self._policy.is_fixed else None
        up, bad = list(filter(_is_up, members)), self._tree.root.spent.bad_nodes
        if sum(self._room(each) for each in up) < group.need.fewest:
            return None
        home = max(reversed(up), key=lambda each: (self._room(each, bad) > 0, self._room(each) > 0))
        expected = sum(self._room(each, bad) for each in up)
        group.order = replace(group.order, wanted=self._tree.root.size_wanted, expected=expected)
        home.joined, grants = None, self._grants_in(home)
        for at, grant in grants.items():
            home.nodes[at].take_again(grant, group=True)
        return home, grants

    def is_stranded(self, group: m.Workload, members: Sequence[AllocationMachine]) -> bool:
        """Whether too few nodes are left of an allocation that no other will follow."""
        has_lost = any(each.has_agents and each.lost for each in members)
        return group.allocation is None and self._policy.is_fixed and has_lost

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

    def release_surplus(self, group: m.Workload, members: Sequence[AllocationMachine]) -> None:
        for allocation in () if self._policy.is_fixed else self._surplus(group, members):
            if not allocation.workloads:
                allocation.release(self._now)

    def request(
        self, group: m.Workload, allocations: Collection[AllocationMachine], limit: float
    ) -> tuple[int, tuple[str, ...]]:
        """How many workers to ask for now, and the nodes that won't do.

        The first request holds the fewest, so that no node waits for others in the queue. One job
        of the `limit` is left for validations, if they have jobs of their own.
        """
        members, validates = self.members(group, allocations), group.order.spec.validation
        jobs = limit - sum(each.is_elastic for each in allocations)
        jobs -= bool(validates and not self._policy.colocates_validations)
        need, step = group.need, group.order.spec.sizes.step
        if not members:
            return need.workers if self._policy.is_fixed else need.fewest, ()
        if self._policy.is_fixed:
            return 0, ()
        if group.allocation is None:
            lacking = need.fewest - sum(self._room(each) for each in members)
            return max(0, lacking) * (self._now >= self._refill_at), self._held(members)
        missing = self._missing(group, members)
        if missing <= 0 or jobs < 1 or self._now < self._grow_at or self._awaits_last(members):
            return 0, ()
        share = max(1, math.ceil(missing / step / jobs)) * step
        return int(min(share, self._largest)), (
            *self._held(members),
            *self._tree.root.spent.bad_nodes,
        )

    def _note_loss(self, now: float, *, may_recur: bool = False) -> None:
        """The first loss in a while is made up for at once, unless it `may_recur`."""
        self._losses = self._losses + 1 if now - self._lost_at < FORGET_S else 1
        self._lost_at, waits = now, self._losses - (not may_recur)
        self._grow_at = now + AFTER_LOSSES.delay_s(waits, Random(0)) if waits else now

    def _note_refusal(self, now: float, workers: int, step: int) -> bool:
        """Returns whether that was the smallest request that can be made."""
        if self._short_since < math.inf:
            self._refill_at = now + RETRY_S
        elif workers > step:
            self._largest = max(1, workers // step // 2) * step
            return False
        self._note_loss(now, may_recur=True)
        return True

    def _surplus(
        self, group: m.Workload, members: Sequence[AllocationMachine]
    ) -> list[AllocationMachine]:
        """The allocations that the pool is to give back itself."""
        if self._now >= self._short_since + PATIENCE_S:
            return list(members)
        coming = [each for each in members if not _is_up(each)]
        if group.allocation is None and len(coming) == len(members):  # Only a fresh start will do.
            return [each for each in coming if not is_first_request(each, group)]
        kept_off = {*self._held(members), *self._tree.root.spent.bad_nodes}
        if stale := [each for each in coming if not {*each.exclude} <= kept_off]:
            return stale
        is_spare = coming and -self._missing(group, members) >= coming[-1].need.workers
        return coming[-1:] if is_spare else []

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

    def _missing(self, group: m.Workload, members: Sequence[AllocationMachine]) -> int:
        wanted = self._tree.root.size_wanted or group.need.workers
        if (attempt := self._tree.root.open_attempt) and attempt.keeps_size:
            wanted = attempt.size
        return wanted - sum(self._room(each, self._tree.root.spent.bad_nodes) for each in members)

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


def is_further(allocation: AllocationMachine, group: m.Workload | None) -> bool:
    """Whether it is for a group that has started elsewhere, and so doesn't wait for it."""
    return bool(group and group.allocation not in (None, allocation.name)) and allocation.is_elastic


def _is_up(allocation: AllocationMachine) -> bool:
    return allocation.state is AllocationState.UP


def _names_alive(allocation: AllocationMachine) -> list[str]:
    return [name for at, name in enumerate(allocation.names) if at not in allocation.lost]
