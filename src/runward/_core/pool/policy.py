"""The rules by which a backend's allocations are filled, kept and added to."""

import math
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from runward._core.pool import messages as m
from runward._core.pool.allocation import AllocationMachine, AllocationState
from runward._core.pool.placement import Grants, Node, most_processes, place_group
from runward._model.data import Data
from runward._model.spec import Resources


class PoolPolicy(Data, frozen=True):
    """How a backend's allocations may be used."""

    is_fixed: bool = False
    """There is one allocation, whose size we don't choose."""
    is_shared: bool = False
    """An allocation may serve several groups. If not, each group has one made for it."""
    colocates_validations: bool = True
    """Validations run beside the groups, room or not. Else they have allocations of their own."""
    max_allocations: float = math.inf
    grows_slowly: bool = False
    """Pending allocations don't outnumber those that are up, since asking can start machines."""
    linger_s: float = 0.0
    """How long an empty allocation is kept for the next workload."""
    stop_wait_s: float = math.inf
    """An allocation is cancelled if a workload outlasts its grace period by this much."""
    per_node: int | None = None

    def is_colocated(self, workload: m.Workload) -> bool:
        return (self.colocates_validations or workload.joins_group) and not workload.is_group

    def suits(self, allocation: AllocationMachine, workload: m.Workload) -> bool:
        """Whether the allocation could hold the workload, if it were empty."""
        need, nodes = workload.need, [free.node for free in allocation.nodes]
        if workload.is_elastic:
            need = replace(need, workers=need.fewest)
        if (workload.is_elastic or allocation.is_elastic) and not self.is_fixed:
            if not self.is_colocated(workload):
                return replace(allocation.need, workers=need.workers) == need
        elif allocation.bad and not self.is_fixed:
            return False
        if self.is_fixed or self.is_colocated(workload):
            return not nodes or self._can_hold(nodes, need)
        if allocation.is_dedicated:
            return workload.is_group and not allocation.was_used
        is_welcome = self.is_shared or not workload.is_group
        return is_welcome and (need == allocation.need or allocation.slots(need) > 0)

    def take_room(self, allocation: AllocationMachine, workload: m.Workload) -> Grants | None:
        """The workload's part of the allocation's nodes, or None if it must wait."""
        nodes, need = allocation.nodes, workload.need
        # Agents that are leaving send a validation straight back, though their job may seem queued.
        takes_early_orders = (allocation.is_dedicated and workload.is_group) or self.is_fixed
        if not nodes or not (allocation.state is AllocationState.UP or takes_early_orders):
            return None
        alive = [at for at in range(len(nodes)) if at not in allocation.lost]
        sound = [at for at in alive if at not in allocation.bad]
        if not self._can_hold([nodes[at].node for at in sound], need):
            sound = alive
        if not self.is_colocated(workload):
            pools = [nodes[at] for at in sound]
            grants = place_group(pools, need, self.per_node, spread=not self.is_shared)
            return grants and {sound[at]: grant for at, grant in grants.items()}
        able = [at for at in sound if most_processes([nodes[at].node], need, None)[0]]
        if not able:
            return None
        at = max(able, key=lambda at: nodes[at].room_for(need))
        return {at: nodes[at].take_for_validation(need, workload.order.spec.resources)}

    def keeps_empty(self, allocation: AllocationMachine, now: float) -> bool:
        """Whether an allocation that nothing waits for is worth keeping a while."""
        has_served = allocation.was_used and not self.colocates_validations
        if allocation.is_dedicated and (has_served or allocation.state is not AllocationState.UP):
            return False
        return now < allocation.empty_since + self.linger_s

    def shortfall(
        self,
        workload: m.Workload,
        allocations: Sequence[AllocationMachine],
        waiting: Collection[m.Workload],
        demand: int,
    ) -> int:
        """How many workloads like this waiting one the open allocations have no room for."""
        suited = [allocation for allocation in allocations if self.suits(allocation, workload)]
        if suited and (self.is_colocated(workload) or suited[0].is_dedicated):
            return 0
        up = sum(allocation.state is AllocationState.UP for allocation in allocations)
        if suited and self.grows_slowly and len(allocations) - up >= max(1, up):
            return 0
        placed = [other for allocation in suited for other in allocation.workloads.values()]
        wanted = sum(other.is_group == workload.is_group for other in waiting)
        if workload.is_group:
            wanted = max(wanted, demand - sum(not self.is_colocated(other) for other in placed))
        return wanted - sum(self._free_slots(allocation, workload.need) for allocation in suited)

    def _can_hold(self, nodes: Sequence[Node], need: Resources) -> bool:
        return sum(most_processes(nodes, need, self.per_node)) >= need.workers

    def _free_slots(self, allocation: AllocationMachine, need: Resources) -> int:
        """Co-located validations end soon, and so take no slot."""
        placed = [other for other in allocation.workloads.values() if not self.is_colocated(other)]
        slots = max(1, allocation.slots(need)) - len(placed)
        if any(other.need != need for other in placed):
            return min(slots, sum(free.room_for(need) for free in allocation.nodes) // need.workers)
        return slots
