"""How long a job's outputs are waited for, and what it means if they never show."""

from collections.abc import Iterator

from runward._core.job.ending import FILE_LAG_S, RECORD_LAG_S
from runward._core.job_steps import Done
from runward._model.exit_codes import Exit, Outcome
from runward._model.jobs import WILDCARD, Submission
from runward._model.reasons import Reason, Why

UNWRITTEN_WAIT_S = 10.0
"""The wait for an output that the job's only node didn't see either."""


def patience_s(looked: Done, job: Submission, *, has_succeeded: bool) -> float:
    if not (looked.missing or looked.short):
        return 0.0
    if not has_succeeded:
        return RECORD_LAG_S
    return FILE_LAG_S if looked.may_lag or len(job.nodes) > 1 else UNWRITTEN_WAIT_S


def shortfalls(fetched: Done) -> Iterator[Reason]:
    if fetched.missing:
        yield Why.OUTPUTS_MISSING(names=list(fetched.missing))
    if fetched.short:
        yield Why.OUTPUTS_SHORT(names=list(fetched.short))


def failure_of(fetched: Done) -> Outcome | None:
    """A pattern may match nothing, but a name must be there, and what the job wrote be whole."""
    named = tuple(name for name in fetched.missing if not WILDCARD.search(name))
    reason = next(shortfalls(Done(missing=named, short=fetched.short)), None)
    return Outcome.of(Exit.OUTPUT_MISSING, reason) if reason else None
