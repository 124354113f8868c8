"""How long a job's outputs are waited for, and what it means if they never show."""

from runward._core.job.ending import FILE_LAG_S, RECORD_LAG_S
from runward._core.job_steps import Done
from runward._model.exit_codes import Exit, Outcome
from runward._model.jobs import WILDCARD, Submission
from runward._model.reasons import Why

UNWRITTEN_WAIT_S = 10.0
"""The wait for an output that the job's only node didn't see either."""


def patience_s(looked: Done, job: Submission, *, has_succeeded: bool) -> float:
    if not looked.missing:
        return 0.0
    if not has_succeeded:
        return RECORD_LAG_S
    return FILE_LAG_S if looked.may_lag or len(job.nodes) > 1 else UNWRITTEN_WAIT_S


def outcome_of(fetched: Done, success: Outcome) -> Outcome:
    """For a job whose script succeeded. A pattern may match nothing, but a name must be there."""
    named = [name for name in fetched.missing if not WILDCARD.search(name)]
    return Outcome.of(Exit.OUTPUT_MISSING, Why.OUTPUTS_MISSING(names=named)) if named else success
