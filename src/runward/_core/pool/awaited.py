"""Validations that their group's workers wait for, while they have no nodes.

A job for them may never start as long as the workers' own is there: a site may allow one job, or
the workers may hold the only nodes that would do. Such a validation runs beside the workers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runward._core.pool.allocation import AllocationMachine, AllocationState
from runward._core.pool.messages import Workload
from runward._core.pool.placement import most_processes

PATIENCE_S = 60.0
"""How long the workers wait, if nothing shows that the validation's job can't start."""


class Awaited(NamedTuple):
    validation: Workload
    group: Workload
    home: AllocationMachine
    """The group's allocation."""
    coming: Sequence[AllocationMachine]
    """The allocations that would suit the validation. None has agents yet."""

    @property
    def fits(self) -> bool:
        nodes = [free.node for free in self.home.nodes]
        return any(most_processes(nodes, self.validation.need, None))

    @property
    def joins_at(self) -> float:
        """When the validation is to join its group, unless it has nodes by then."""
        if not self.fits:
            return math.inf
        is_refused = any(
            each.met_full_queue and each.state is AllocationState.REQUESTED for each in self.coming
        )
        is_hopeless = is_refused or self.group.joins_group
        return self.group.waits_since + (0.0 if is_hopeless else PATIENCE_S)
