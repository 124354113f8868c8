"""What the end of a job that held nodes means for the workers that were on them."""

from collections.abc import Sequence

from msgspec.structs import replace

from runward._core.exit_codes import Exit
from runward._core.faults import OUT_OF_TIME, Fault, Kind
from runward._core.placement import Node, gpus_needed
from runward._core.spec import Resources
from runward._core.words import counted

VACATED = 75
"""The exit status of agents that left a group unfinished because they were told to go."""

_EVICTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job's agents were told to leave")


def for_tenants(fault: Fault, *, was_up: bool) -> Fault:
    """`fault` is the job's own. It `was_up` if its agents had got as far as saying so."""
    if fault.exit is Exit.OUT_OF_WALLTIME:
        return OUT_OF_TIME if was_up else replace(fault, kind=Kind.REFUSED)
    if fault.exit is not Exit.NONZERO_EXIT:
        return fault if fault.kind is Kind.USER else replace(fault, output="")
    if fault.exit_code == VACATED:
        return _EVICTED
    if was_up or (fault.exit_code or 0) > 128:
        message = f"the agents were lost: {fault.message}"
        return Fault(Kind.LOST, Exit.WORKER_LOST, message, output=fault.output)
    message = f"the agents could not start: {fault.message}"
    return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, message, output=fault.output)


def too_large(need: Resources, nodes: Sequence[Node]) -> Fault:
    has = f"{counted(len(nodes), 'node')} with {counted(sum(n.gpus for n in nodes), 'GPU')}"
    asked = f"{counted(need.workers, 'worker')} with {counted(gpus_needed(need), 'GPU')}"
    message = f"{asked} can't be placed in this allocation, which has {has}"
    return Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, message)


def would_recur(fault: Fault) -> bool:
    """Asking for another allocation is no use, or is not what the person who cancelled it wants."""
    final = (Exit.CANCELLED, Exit.SETUP_FAILED, Exit.LAUNCH_FAILED, Exit.LIMIT_EXCEEDED)
    return fault.kind is Kind.REFUSED or fault.exit in final
