"""What the loss of an allocation means for the workloads that were in it."""

from collections.abc import Sequence

from msgspec.structs import replace

from runward._core.pool.placement import Node, gpus_needed
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.reasons import Why
from runward._model.spec import Resources

VACATED = 75
"""The exit status of agents that left a group unfinished because they were told to go."""

STORAGE_FAILED = 74
"""The exit status of an agent whose storage gave an error that may pass."""

NEXT_LIFE = "runward: the job has started again"
"""In the log of a job that was requeued, this line separates one start from the next."""

_EVICTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, Why.AGENTS_EVICTED())

NO_JOB_TO_SPARE = Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, Why.NO_JOB_TO_SPARE())
TOO_FEW_LEFT = Fault(Kind.REFUSED, Exit.NODE_FAILURE, Why.TOO_FEW_LEFT())
NO_AGENTS = Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, Why.AGENTS_NEVER_RAN())


def for_workloads(fault: Fault, *, was_up: bool) -> Fault:
    """Turn a job's fault into its workloads'. `was_up` says that its agents had reported in."""
    fault = replace(fault, output=fault.output.rpartition(NEXT_LIFE)[2].strip("\n"))
    if fault.exit is Exit.OUT_OF_WALLTIME:
        return OUT_OF_TIME if was_up else replace(fault, kind=Kind.REFUSED)
    if fault.exit is not Exit.NONZERO_EXIT:
        is_telling = fault.kind is Kind.USER and fault.exit is not Exit.CANCELLED
        return fault if is_telling else replace(fault, output="")
    if fault.exit_code == VACATED:
        return _EVICTED
    if was_up or fault.exit_code == STORAGE_FAILED or (fault.exit_code or 0) > 128:
        return Fault(
            Kind.LOST, Exit.WORKER_LOST, Why.AGENTS_LOST(fault.message), output=fault.output
        )
    message = Why.AGENTS_NOT_STARTED(fault.message)
    return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, message, output=fault.output)


def for_validation(fault: Fault) -> Fault:
    why = Why.VALIDATION_REFUSED if would_recur(fault) else Why.VALIDATION_CUT_SHORT
    return replace(fault, message=why(fault.message))


def too_large(need: Resources, nodes: Sequence[Node]) -> Fault:
    gpus, need = (
        sum(node.gpus for node in nodes),
        replace(need, workers=need.fewest or need.workers),
    )
    reason = Why.TOO_LARGE(
        workers=need.workers, needed=gpus_needed(need), nodes=len(nodes), gpus=gpus
    )
    return Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, reason)


def would_recur(fault: Fault) -> bool:
    """Whether another allocation would fail alike, or is not wanted by whoever cancelled this."""
    final = (Exit.CANCELLED, Exit.SETUP_FAILED, Exit.LAUNCH_FAILED, Exit.LIMIT_EXCEEDED)
    return fault.kind is Kind.REFUSED or (fault.exit in final and fault.kind is not Kind.LOST)
