"""Weighing what a job wrote about its end against what its scheduler says."""

import math
from collections.abc import Sequence

from runward._core.exit_codes import Exit, ExitCode
from runward._core.faults import Fault, Kind
from runward._core.job.status import Outcome
from runward._core.job.steps import Seen

RECORD_LAG_S = 3.0
"""How long a job that has told its own outcome waits for the scheduler's record."""

FILE_LAG_S = 60.0
"""How long a job that completed waits for its files to show. NFS caches for this long."""

_KINDS = {Exit.NODE_FAILURE: Kind.LOST, Exit.PREEMPTED: Kind.PREEMPTED}
_SCRIPTS_OWN = (Exit.SUCCESS, Exit.NONZERO_EXIT)


def is_clean(seen: Seen) -> bool:
    """It ended well, and nothing suggests that the scheduler has more to tell."""
    cause = seen.status.cause if seen.status else None
    agreed = cause is None or cause.status == Exit.SUCCESS
    return agreed and seen.outcome == Outcome(0) and not seen.doubtful


def patience_s(cause: ExitCode | None, outcome: Outcome | None) -> float:
    """How long to wait for the other account. With neither, nothing can be concluded."""
    if cause is None:
        return math.inf if outcome is None else RECORD_LAG_S
    if outcome is not None or cause.status not in _SCRIPTS_OWN:
        return 0.0
    return FILE_LAG_S if cause.status == Exit.SUCCESS else RECORD_LAG_S


def fault_of(cause: ExitCode | None, seen: Seen, setup: Sequence[str]) -> Fault | None:
    """None for a success. If the scheduler ended the job, the script's exit is only an effect."""
    outcome = seen.outcome
    status = seen.status.exit_status if seen.status else None
    if cause is not None and cause.status not in _SCRIPTS_OWN:
        code = cause
    elif outcome is not None and outcome.setup_line is not None:
        line = setup[outcome.setup_line]
        code = Exit.SETUP_FAILED.because(
            f"the set-up line {line!r} failed with status {outcome.exit_status}"
        )
    elif outcome is not None and outcome.terminated and cause is None:
        code = Exit.CANCELLED.because("the job got SIGTERM, and the scheduler doesn't say why")
    elif outcome is not None and outcome.exit_status:
        status = outcome.exit_status
        code = Exit.NONZERO_EXIT.because(f"the job exited with status {status}")
    elif cause is not None and cause.status != Exit.SUCCESS:
        code = cause
    else:
        return None
    exit_ = exit_of(code)
    own_status = status if exit_ is Exit.NONZERO_EXIT else None
    kind = _KINDS.get(exit_, Kind.USER)
    return Fault(kind, exit_, code.message, exit_code=own_status, output=seen.tail)


def exit_of(code: ExitCode) -> Exit:
    """A plugin may have numbers of its own."""
    return Exit(code.status) if code.status in set(Exit) else Exit.REFUSED_BY_SITE
