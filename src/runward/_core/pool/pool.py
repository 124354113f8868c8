"""The fleet: which allocations a controller asks for, who goes into which, and when one goes back.

An allocation is some nodes with an agent on each: this machine, a batch job or a placement group.
Its tenants are groups and validations. They are seated in order, so that a stream of small ones
can't starve a large one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from runward._core.instructions import Start, StartGroup
from runward._core.pool.placement import Grants, Node, NodeResources, seat, squeezed
from runward._model.data import Data
from runward._model.spec import Resources


class PoolPolicy(Data, frozen=True):
    """What sets the backends apart."""

    is_given: bool = False
    """There is one allocation, whose size we don't choose."""
    is_shared: bool = False
    """Groups follow each other, or run side by side. Else each has an allocation made for it."""
    has_guests: bool = True
    """Validations squeeze in beside the groups. Else they have allocations of their own."""
    limit: float = math.inf
    """On allocations at once."""
    grows_slowly: bool = False
    """No more allocations wait than are up, since asking for them can start machines."""
    linger_s: float = 0.0
    """How long an empty allocation is kept for the next tenant."""
    per_node: int | None = None


class Workload:
    def __init__(self, ticket: int, run: str, order: Start) -> None:
        self.ticket, self.run, self.order = ticket, run, order
        self.index = None if isinstance(order, StartGroup) else order.manifest.index
        """That of the checkpoint to validate. None for a group."""
        self.need = order.spec.resources
        if order.spec.validation and not self.is_group:
            self.need = order.spec.validation.resources
        self.allocation: Allocation | None = None
        self.grants: Grants = {}

    @property
    def is_group(self) -> bool:
        return self.index is None


class Allocation:
    def __init__(self, name: str, need: Resources, *, is_private: bool) -> None:
        self.name, self.need = name, need
        self.is_private = is_private
        """It is for one group, which is seated before it is up, to start with no controller."""
        self.is_taken = False
        """It has had a tenant."""
        self.pools: list[NodeResources] = []
        """Empty until its size is known."""
        self.is_asked = self.is_up = self.is_closing = self.is_released = False
        self.is_surplus = False
        """The queue has no room for it, and others will do."""
        self.tenants: dict[int, Workload] = {}
        self.empty_since = math.inf

    def size(self, nodes: Sequence[Node]) -> None:
        self.pools = self.pools or [NodeResources(node) for node in nodes]

    def slots(self, need: Resources) -> int:
        """How many such tenants it holds when it is empty."""
        if not self.pools:
            return int(need == self.need)
        return sum(pool.node.holds(need) for pool in self.pools) // need.workers


class Acquire(Data, frozen=True):
    allocation: Allocation
    groups: int
    """How many such tenants there is work for."""


class Seat(Data, frozen=True):
    tenant: Workload


class Release(Data, frozen=True):
    allocation: Allocation


class TurnAway(Data, frozen=True):
    """It will never fit into the allocation that was given."""

    tenant: Workload
    nodes: tuple[Node, ...]


Move = Acquire | Seat | Release | TurnAway


def last_number(names: Iterable[str]) -> int:
    """Allocations that were given up before they became jobs leave gaps in the numbers."""
    return max((int(name.rpartition("_")[2]) for name in names), default=0)


class AllocationPool:
    def __init__(self, terms: PoolPolicy, named: int = 0) -> None:
        """`named` is the last number that earlier controllers gave an allocation."""
        self._terms, self._limit, self._named = terms, terms.limit, named
        self.allocations: dict[str, Allocation] = {}
        self.waiting: dict[int, Workload] = {}
        self.appetite = 0
        """How many groups could run at once, though they are not yet waiting."""
        self.is_winding_up = False

    @property
    def has_room(self) -> bool:
        """Whether another trial could start, or could cause an allocation to be asked for."""
        if self.waiting:
            return False
        if not self._terms.is_given:
            return True
        pools = [pool for allocation in self._open for pool in allocation.pools]
        return not pools or any(pool.has_room for pool in pools)

    @property
    def deadline(self) -> float:
        since = min((allocation.empty_since for allocation in self._open), default=math.inf)
        return since + self._terms.linger_s

    def reseat(self, tenant: Workload, allocation: Allocation, grants: Grants) -> None:
        """Where an earlier controller had put it."""
        for node, grant in grants.items():
            allocation.pools[node].take_again(grant, group=not self._is_guest(tenant))
        self._move_in(tenant, allocation, grants)

    def remove(self, tenant: Workload) -> None:
        self.waiting.pop(tenant.ticket, None)
        if allocation := tenant.allocation:
            del allocation.tenants[tenant.ticket]
            for node, grant in tenant.grants.items():
                allocation.pools[node].give_back(grant, group=not self._is_guest(tenant))

    def meet_full_queue(self, allocation: Allocation) -> bool:
        """Whether to do without it, and with those that we have, and not keep asking."""
        others = [other for other in self._open if other is not allocation and other.is_asked]
        if not self._terms.is_shared or not any(o.slots(allocation.need) for o in others):
            return False
        self._limit = len(others)
        allocation.is_surplus = True
        return True

    def meet_refusal(self) -> None:
        """Do without what is gone. If each were replaced, there would always be one to hope for."""
        if self._terms.is_shared:
            self._limit = max(1, len(self._open))

    def welcome(self, allocation: Allocation, nodes: Sequence[Node]) -> None:
        """It is up, so whatever made us do with fewer may have passed."""
        allocation.size(nodes)
        allocation.is_asked = allocation.is_up = True
        allocation.is_closing = False
        self._limit = min(self._terms.limit, self._limit + 1)

    def stranded(self, gone: Allocation) -> list[Workload]:
        """Those that were waiting for this allocation, and have no other to hope for."""
        return [
            tenant
            for tenant in self.waiting.values()
            if (self._terms.is_given or gone.slots(tenant.need) or gone.need == tenant.need)
            and not any(self._suits(other, tenant) for other in self._open)
        ]

    def plan(self, now: float) -> list[Move]:
        moves: list[Move] = [*self._seat_waiting(), *self._release_empty(now)]
        if acquire := self._acquire():
            moves.append(acquire)
        return moves

    @property
    def _open(self) -> list[Allocation]:
        return [a for a in self.allocations.values() if not (a.is_closing or a.is_released)]

    def _is_guest(self, tenant: Workload) -> bool:
        return self._terms.has_guests and not tenant.is_group

    def _suits(self, allocation: Allocation, tenant: Workload) -> bool:
        need, nodes = tenant.need, [pool.node for pool in allocation.pools]
        if self._terms.is_given or self._is_guest(tenant):
            return not nodes or sum(squeezed(nodes, need, self._terms.per_node)) >= need.workers
        if allocation.is_private:
            return tenant.is_group and not allocation.is_taken
        is_welcome = self._terms.is_shared or not tenant.is_group
        return is_welcome and (need == allocation.need or allocation.slots(need) > 0)

    def _seat_waiting(self) -> Iterator[Move]:
        is_blocked = False
        for tenant in list(self.waiting.values()):
            suited = [allocation for allocation in self._open if self._suits(allocation, tenant)]
            if self._terms.is_given and self._open and not suited:
                del self.waiting[tenant.ticket]
                yield TurnAway(tenant, tuple(pool.node for pool in self._open[0].pools))
            elif not (is_blocked and tenant.is_group):
                if any(self._try(allocation, tenant) for allocation in suited):
                    yield Seat(tenant)
                else:
                    is_blocked |= tenant.is_group

    def _try(self, allocation: Allocation, tenant: Workload) -> bool:
        pools, need, terms = allocation.pools, tenant.need, self._terms
        if not pools or not (allocation.is_up or allocation.is_private):
            return False
        if self._is_guest(tenant):
            able = [at for at, pool in enumerate(pools) if squeezed([pool.node], need, None)[0]]
            at = max(able, key=lambda at: pools[at].room_for(need))
            grants = {at: pools[at].take_for_validation(need, tenant.order.spec.resources)}
        elif not (grants := seat(pools, need, terms.per_node, spread=not terms.is_shared) or {}):
            return False
        del self.waiting[tenant.ticket]
        self._move_in(tenant, allocation, grants)
        return True

    def _move_in(self, tenant: Workload, allocation: Allocation, grants: Grants) -> None:
        tenant.allocation, tenant.grants = allocation, grants
        allocation.tenants[tenant.ticket], allocation.is_taken = tenant, True

    def _release_empty(self, now: float) -> Iterator[Release]:
        terms = self._terms
        for allocation in self.allocations.values():
            is_awaited = any(self._suits(allocation, t) for t in self.waiting.values())
            is_spent = allocation.is_closing or allocation.is_surplus
            if allocation.tenants or (is_awaited and not is_spent):
                allocation.empty_since = math.inf
                continue
            allocation.empty_since = min(allocation.empty_since, now)
            has_served = allocation.is_taken and not terms.has_guests
            is_spent |= allocation.is_private and (has_served or not allocation.is_up)
            has_lingered = now >= allocation.empty_since + terms.linger_s
            if (is_spent or has_lingered or self.is_winding_up) and not allocation.is_released:
                allocation.is_released = True
                yield Release(allocation)

    def _acquire(self) -> Acquire | None:
        """One at a time, so that a refusal or a full queue is met once."""
        if not self.waiting:
            return None
        terms, open_ = self._terms, self._open
        if len(self.allocations) >= self._limit or not all(a.is_asked for a in open_):
            return None
        up = sum(allocation.is_up for allocation in open_)
        for tenant in self.waiting.values():
            suited = [allocation for allocation in open_ if self._suits(allocation, tenant)]
            if suited and (self._is_guest(tenant) or suited[0].is_private):
                continue
            if suited and terms.grows_slowly and len(open_) - up >= max(1, up):
                continue
            seated = [t for allocation in suited for t in allocation.tenants.values()]
            demand = sum(t.is_group == tenant.is_group for t in (*seated, *self.waiting.values()))
            demand = max(demand, self.appetite if tenant.is_group else 0)
            if (short := demand - sum(max(1, a.slots(tenant.need)) for a in suited)) > 0:
                self._named += 1
                is_private = tenant.is_group and not (terms.is_shared or terms.is_given)
                name = f"job_{self._named:03d}"
                self.allocations[name] = Allocation(name, tenant.need, is_private=is_private)
                return Acquire(self.allocations[name], short if tenant.is_group else 1)
        return None
