"""What the end of a job that held nodes means for the workers that were on them."""

from collections.abc import Sequence

from msgspec.structs import replace

from runward._core.pool.placement import Node, gpus_needed
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.jobs import Phase, Submission
from runward._model.spec import Resources
from runward._present.detail import job_standing
from runward._values.words import counted

VACATED = 75
"""The exit status of agents that left a group unfinished because they were told to go."""

NEXT_LIFE = "runward: the job has started again"
"""In the log of a job that was requeued, this parts its lives."""

_EVICTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job's agents were told to leave")

NO_AGENTS = Fault(
    Kind.REFUSED,
    Exit.LAUNCH_FAILED,
    "the job exited with status 0 and never started its agents: see 'launcher' and 'python'",
)


def for_tenants(fault: Fault, *, was_up: bool) -> Fault:
    """`fault` is the job's own. It `was_up` if its agents had got as far as saying so."""
    fault = replace(fault, output=fault.output.rpartition(NEXT_LIFE)[2].strip("\n"))
    if fault.exit is Exit.OUT_OF_WALLTIME:
        return OUT_OF_TIME if was_up else replace(fault, kind=Kind.REFUSED)
    if fault.exit is not Exit.NONZERO_EXIT:
        is_telling = fault.kind is Kind.USER and fault.exit is not Exit.CANCELLED
        return fault if is_telling else replace(fault, output="")
    if fault.exit_code == VACATED:
        return _EVICTED
    if was_up or (fault.exit_code or 0) > 128:
        message = f"the agents were lost: {fault.message}"
        return Fault(Kind.LOST, Exit.WORKER_LOST, message, output=fault.output)
    message = f"the agents could not start: {fault.message}"
    return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, message, output=fault.output)


def awaited(job: Submission, *, is_ending: bool) -> str:
    """Where a job stands that has no agents. It `is_ending` if they were there, and are lost."""
    if job.phase is not Phase.RUNNING:
        return job_standing(job)
    return f"job {job.id} is {'ending' if is_ending or job.reason else 'setting up'}"


def for_validation(fault: Fault) -> Fault:
    """Its message follows the words "validation of checkpoint_000003"."""
    verb = "could not run" if would_recur(fault) else "was cut short"
    return replace(fault, message=f"{verb}: {fault.message}")


def setup_failed(line: str, status: int, output: str) -> Fault:
    message = f"the set-up line {line!r} failed with status {status}"
    return Fault(Kind.USER, Exit.SETUP_FAILED, message, output=output)


def too_large(need: Resources, nodes: Sequence[Node]) -> Fault:
    has = f"{counted(sum(n.gpus for n in nodes), 'GPU')} on {counted(len(nodes), 'node')}"
    asked = f"{counted(need.workers, 'worker')} with {counted(gpus_needed(need), 'GPU')} in all"
    message = f"{asked} can't be placed in this allocation, which has {has}"
    return Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, message)


def would_recur(fault: Fault) -> bool:
    """Asking for another allocation is no use, or is not what the person who cancelled it wants."""
    final = (Exit.CANCELLED, Exit.SETUP_FAILED, Exit.LAUNCH_FAILED, Exit.LIMIT_EXCEEDED)
    return fault.kind is Kind.REFUSED or fault.exit in final
