"""The steps that a job machine asks for, one at a time, and what can come of them."""

from enum import StrEnum, auto

from runward._model.data import Data
from runward._model.exit_codes import ExitCode
from runward._model.jobs import ArrayTasks, JobStatus, ScriptOutcome, Submission
from runward._model.reasons import Text


class Verb(StrEnum):
    """What a step does. Each can be cut short and done again."""

    UPLOAD = auto()
    FIND = auto()
    SUBMIT = auto()
    POLL = auto()
    EXAMINE = auto()
    CANCEL = auto()
    LOOK = auto()
    RETRIEVE = auto()
    PROBE = auto()


class Step(Data, frozen=True):
    """One thing to do about a job. It replaces any step that is still under way."""

    number: int
    verb: Verb
    job: Submission
    hurry: bool = False
    """For a poll: a change is expected at any moment."""
    with_inputs: bool = False
    """For an upload: no job has run yet, so there is no work that they would overwrite."""


class Done(Data, frozen=True):
    job_id: str | None = None
    """The job that was submitted, found or cancelled."""
    missing: tuple[str, ...] = ()
    """The outputs that aren't there."""
    short: tuple[str, ...] = ()
    """Those of which less can be read than the job wrote."""
    may_lag: bool = False
    """The job saw more of its outputs than the look did, or has not said what it saw."""


class Refused(Data, frozen=True):
    code: ExitCode


class Seen(Data, frozen=True):
    """The result of a poll or of an examination."""

    status: JobStatus | None
    """None if only the job's own files have changed."""
    claimed_by: str | None = None
    """The id of the job that has begun this attempt. It is ours, unless ours is a duplicate."""
    outcome: ScriptOutcome | None = None
    doubtful: bool = False
    """Part of it may have failed, whatever its exit status says."""
    tail: str = ""
    lost_node: bool = False
    """It waits because its scheduler has requeued it, unasked, after a node's failure."""
    tasks: ArrayTasks | None = None


class Trouble(StrEnum):
    OUTAGE = "outage"
    QUEUE_FULL = "queue_full"
    LOCKED_OUT = "locked_out"
    """Trying again without a person could get the account locked."""


class Failed(Data, frozen=True):
    trouble: Trouble
    reason: Text


StepResult = Done | Refused | Seen | Failed


class StepEnded(Data, frozen=True):
    number: int
    result: StepResult
