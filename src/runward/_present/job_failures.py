"""The words that are particular to a batch job's failure."""

from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind

_CANNOT_EXECUTE = (126, 127)


def why_not_retried(fault: Fault) -> str:
    if fault.kind is Kind.REFUSED:
        return "Not retried: the answer would be the same."
    if fault.exit is Exit.OUT_OF_WALLTIME:
        return "Not continued. If it can go on from where it was, set --max-continuations N."
    if fault.exit is Exit.CANCELLED:
        return "Not retried: someone else ended it."
    may_pass = fault.exit_code not in (None, 0, *_CANNOT_EXECUTE)
    return would_fail_again(f"--retry-on {fault.exit_code}" if may_pass else "")


def would_fail_again(opt_in: str) -> str:
    return "Not retried: it would fail again." + (f" If it may pass, set {opt_in}." * bool(opt_in))


def next_step(fault: Fault, resume: str, *, has_run: bool) -> str:
    """`resume` submits the stored job as it is. A changed one needs a new name if this has run."""
    if fault.kind in (Kind.LOST, Kind.PREEMPTED) or fault.exit is Exit.CANCELLED:
        return f"To submit it again: {resume}"
    remedy = {
        Exit.OUT_OF_MEMORY: "Ask for more with --memory",
        Exit.OUT_OF_WALLTIME: "Ask for more with --time",
        Exit.SETUP_FAILED: "Fix the set-up line",
        Exit.SCHEDULER_MISSING: "See `runward doctor`",
    }.get(fault.exit, "Fix the request" if fault.kind is Kind.REFUSED else "Fix the script")
    if not has_run:
        return f"{remedy}, and submit it again."
    return f"{remedy}, and submit under a new name. To try it again unchanged: {resume}"
