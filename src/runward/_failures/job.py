"""The words that are particular to a batch job's failure."""

from runward._core.exit_codes import Exit
from runward._core.faults import Fault, Kind


def not_retried(fault: Fault) -> str:
    if fault.kind is Kind.REFUSED:
        return "Not retried: the answer would be the same."
    if fault.exit is Exit.OUT_OF_WALLTIME:
        return "Not continued. If it can go on from where it was, set --max-continuations N."
    if fault.exit is Exit.CANCELLED:
        return "Not retried: someone else ended it."
    way = f". If not, set --retry-on {fault.exit_code}" if fault.exit_code else ""
    return f"Not retried: it would fail again{way}."


def next_step(fault: Fault, resume: str) -> str:
    """`resume` submits the stored job as it is, so a change needs a new run."""
    if fault.kind in (Kind.LOST, Kind.PREEMPTED) or fault.exit is Exit.CANCELLED:
        return f"To submit it again: {resume}"
    remedy = {
        Exit.OUT_OF_MEMORY: "Ask for more with --memory",
        Exit.OUT_OF_WALLTIME: "Ask for more with --time",
        Exit.SETUP_FAILED: "Mend the set-up line",
        Exit.SCHEDULER_MISSING: "See `runward doctor`",
    }.get(fault.exit, "Mend the request" if fault.kind is Kind.REFUSED else "Mend the script")
    return f"{remedy}, and submit under a new name. To try it again unchanged: {resume}"
