"""Where a batch job stands: as its scheduler says, as it says itself, and as we have recorded."""

import re
from enum import StrEnum

from runward._model.data import Data
from runward._model.exit_codes import ExitCode
from runward._model.reasons import Reason, Why
from runward._model.tasks import Ranges

WILDCARD = re.compile(r"([*?]|\[!?[\w.-]+\])")
"""In the name of an output."""


class Phase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    """It may have processes, even if it is suspended or on its way out."""
    NEVER_RUNNABLE = "never_runnable"
    """It will stay in the queue until it is cancelled."""
    ENDED = "ended"
    ABSENT = "absent"
    """The scheduler answered, and doesn't know the job. Most forget a job soon after it ends."""


class JobStatus(Data, frozen=True):
    phase: Phase
    reason: str = ""
    """Why it waits, or what is unusual about how it runs, in the scheduler's words."""
    nodes: tuple[str, ...] = ()
    cause: ExitCode | None = None
    """Why it can never run, or how it ended if the scheduler says, `Exit.SUCCESS` included."""
    exit_status: int | None = None
    """The script's, if the scheduler says: as in a shell, 128 + N after signal N."""
    cancelled_by_other: bool | None = None
    """Whether someone but the job's owner cancelled it, if the scheduler says who did."""


class ScriptOutcome(Data, frozen=True):
    """How the job's script ended, as the job itself wrote it down."""

    exit_status: int
    setup_line: int | None = None
    """The index of the set-up line that failed, if the script was never reached."""
    terminated: bool = False
    """It got SIGTERM, so even an exit status of 0 may mean that it was cut short."""
    warned: bool = False
    """It got the warning of its time limit that it had asked for."""
    preempted: bool = False
    """It got that signal, or its steps got one, because it was being preempted."""
    task: str | None = None
    """In an array, the task that failed."""
    unstarted: int = 0
    """How many of an array's tasks have not begun."""


class ArrayTasks(Data, frozen=True):
    """The tasks of an array that have begun, by their indexes."""

    succeeded: Ranges = ()
    failed: dict[int, Ranges] = {}
    """By their exit status."""
    unfinished: Ranges = ()
    """They are running, or were cut short."""


class Submission(Data, frozen=True):
    """What the journal knows of one attempt's job."""

    attempt: int
    token: str
    avoid: tuple[str, ...] = ()
    sent: bool = False
    """Recorded before the first submit. From then on the job may exist, with or without an id."""
    doubled: bool = False
    """It was sent again after a reply was lost, so several jobs may have its token."""
    id: str | None = None
    submitted_at: float | None = None
    started_at: float | None = None
    phase: Phase | None = None
    reason: str = ""
    nodes: tuple[str, ...] = ()
    skipped: Ranges = ()
    """The tasks of an array that have succeeded in earlier attempts."""
    tasks: ArrayTasks | None = None


def status_of(job: Submission) -> Reason:
    phase = job.phase and job.phase.value
    return Why.JOB_STATUS(job.reason, id=job.id, phase=phase, nodes=list(job.nodes))
