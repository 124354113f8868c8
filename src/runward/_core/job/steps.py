"""The steps that a job machine asks for, one at a time, and what can come of them."""

from enum import StrEnum

from runward._model.data import Tagged
from runward._model.exit_codes import ExitCode
from runward._model.jobs import JobStatus, ScriptOutcome, Submission


class Verb(StrEnum):
    """Each can be cut short and done again. The values complete "could not ..."."""

    UPLOAD = "upload the job"
    FIND = "look for the job"
    SUBMIT = "submit the job"
    POLL = "ask about the job"
    EXAMINE = "learn how the job ended"
    CANCEL = "cancel the job"
    RETRIEVE = "retrieve the outputs"
    PROBE = "reach the scheduler"


class Step(Tagged, frozen=True):
    """It replaces any step that is still under way."""

    number: int
    verb: Verb
    job: Submission
    hurry: bool = False
    """For a poll: a change is expected at any moment."""
    with_inputs: bool = False
    """For an upload: no job has run yet, so there is no work that they would overwrite."""


class Done(Tagged, frozen=True):
    job_id: str | None = None
    """The job that was submitted, found or cancelled."""
    missing: tuple[str, ...] = ()
    """The outputs that the job didn't leave."""


class Refused(Tagged, frozen=True):
    code: ExitCode


class Seen(Tagged, frozen=True):
    """The result of a poll or of an examination."""

    status: JobStatus | None
    """None if only the job's own files have changed."""
    claimed_by: str | None = None
    """The id of the job that has begun this attempt. It is ours, unless ours is a duplicate."""
    outcome: ScriptOutcome | None = None
    doubtful: bool = False
    """Part of it may have failed, whatever its exit status says."""
    tail: str = ""


class Trouble(StrEnum):
    OUTAGE = "outage"
    QUEUE_FULL = "queue_full"
    LOCKED_OUT = "locked_out"
    """Trying again without a person could get the account locked."""


class Failed(Tagged, frozen=True):
    trouble: Trouble
    reason: str


StepResult = Done | Refused | Seen | Failed


class StepEnded(Tagged, frozen=True):
    number: int
    result: StepResult
