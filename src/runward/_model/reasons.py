"""Why something happened to a run, as data. `_present.reasons` has the sentence for each code."""

from enum import StrEnum, auto
from typing import Any

from runward._model.data import Data


class Why(StrEnum):
    """The code of a `Reason`. Journals store its value, so a renamed member must keep that."""

    def __call__(self, cause: "Text" = "", **facts: Any) -> "Reason":
        return Reason(self, facts, cause)

    # Any run.
    FAULT = auto()
    ABORT_REQUESTED = auto()
    PAUSE_REQUESTED = auto()
    INTERRUPTED = auto()
    CALLER_LEFT = auto()
    CONTROLLER_SIGNALLED = auto()

    # A run that waits for others.
    AWAITS_RUNS = auto()
    AWAITED_RUN_ENDED = auto()
    AWAITED_RUN_GONE = auto()
    START_NOT_TAKEN = auto()

    # Refusing a spec under the name of an existing run.
    NAME_OF_OTHER_KIND = auto()
    JOB_FINISHED_BEFORE = auto()
    JOB_ENDED_BEFORE = auto()
    BACKEND_IN_USE = auto()
    ITEMS_IN_USE = auto()
    CHECKPOINTS_IN_FOLDER = auto()
    CHECKPOINTS_AT_URL = auto()

    # A training run or a trial.
    ALL_RETURNED = auto()
    STOPPED_EARLY = auto()
    REACHED_LIMIT = auto()
    NEVER_STARTED = auto()
    AWAITS_TURN = auto()
    NOT_CLONED = auto()
    PAUSED_UNSAVED = auto()
    START_DELAYED = auto()
    START_GIVEN_UP = auto()
    GONE_FROM_FOLDER = auto()
    GONE_FROM_STORAGE = auto()
    CHECKPOINT_UNREAD = auto()
    CHECKPOINTS_UNSCORED = auto()
    STORAGE_DELAYED = auto()
    DEBRIS_LEFT = auto()
    WORKING_IN_JOB = auto()
    NO_WORKERS_KNOWN = auto()

    # Validations.
    VALIDATIONS_FAILED = auto()
    VALIDATION_NOT_CONFIGURED = auto()
    VALIDATION_REFUSED = auto()
    VALIDATION_CUT_SHORT = auto()
    VALIDATION_NOT_STARTED = auto()
    VALIDATION_TIMED_OUT = auto()
    VALIDATION_OUT_OF_TIME = auto()

    # The workers of a group.
    BAD_NODE = auto()
    ABSENT_FROM_COLLECTIVE = auto()
    SILENT = auto()
    HUNG = auto()
    PREEMPTED = auto()
    ENDED_AFTER_WARNING = auto()
    TIME_LIMIT_WARNING = auto()
    TIME_LIMIT_REACHED = auto()
    REPORTS_UNEVEN = auto()
    REPORTS_DIFFER = auto()
    REPORTS_DIFFER_AT_COLLECTIVE = auto()
    COLLECTIVES_DIFFER = auto()
    RETURNED_BEFORE_COLLECTIVE = auto()
    NOTHING_TO_VALIDATE = auto()
    SHARD_COUNTS_DIFFER = auto()
    SHARD_PLACES_DIFFER = auto()
    SHARD_RANKS_CHANGED = auto()
    LOOP_LEFT_UNEVENLY = auto()
    NOT_RESCUED = auto()
    METRIC_MISSING = auto()

    # An elastic group.
    RESIZED_ON_REQUEST = auto()
    RESIZED_FOR_NODES = auto()
    RESIZED_FOR_STRAGGLER = auto()
    RESIZE_WAITS = auto()
    AT_BREAKPOINT = auto()
    START_UNREAD = auto()
    TOO_FEW_JOINED = auto()
    TOO_FEW_LEFT = auto()
    NOT_GROWN = auto()
    HOME_UNREACHABLE = auto()
    LOST_WITH_NODE = auto()
    NO_OTHER_NODE = auto()

    # A batch job.
    JOB_STATUS = auto()
    JOB_EXITED = auto()
    TASK_EXITED = auto()
    TASKS_NEVER_RAN = auto()
    JOB_TERMINATED = auto()
    JOB_STOPPED_AT_WARNING = auto()
    JOB_STOPPED_AT_PREEMPTION = auto()
    JOB_CANCELLED_IN_QUEUE = auto()
    JOB_VANISHED = auto()
    SETUP_FAILED = auto()
    OUTPUTS_AWAITED = auto()
    OUTPUTS_MISSING = auto()
    OUTPUTS_SHORT = auto()
    QUEUE_FULL = auto()
    NO_SUBMITS = auto()
    NO_COMMANDS = auto()
    NO_FOLLOW_UP = auto()
    GPU_IDLE = auto()
    SLOW_DATA = auto()
    SLOW_COMPUTE = auto()
    TAKEOVERS_FRUITLESS = auto()
    STEP_FAILED = auto()
    STEP_DELAYED = auto()

    # An allocation.
    JOB_SETTING_UP = auto()
    JOB_ENDING = auto()
    JOB_NOT_NEEDED = auto()
    AGENTS_NEVER_RAN = auto()
    AGENTS_NOT_STARTED = auto()
    AGENTS_EVICTED = auto()
    AGENTS_LOST = auto()
    TOO_LARGE = auto()
    ONE_NODE_ONLY = auto()
    NO_JOB_TO_SPARE = auto()
    JOB_STEP_EXITED = auto()

    # A map.
    TASKS_ENDED = auto()
    TASKS_FAILED_ALIKE = auto()
    TASK_TIMED_OUT = auto()
    TASK_ENDS_WORKERS = auto()
    TASK_OUTLASTS_JOBS = auto()
    NO_TASKS_LEFT = auto()

    # A run that supervises children.
    NO_MORE_WORK = auto()
    TIME_BUDGET_SPENT = auto()
    FAIL_FAST = auto()
    ALL_FAILED_ALIKE = auto()
    PARENT_FAILED = auto()
    NO_TURN_GIVEN = auto()
    CHILDREN_ENDED = auto()
    CHILDREN_ENDED_EARLY = auto()
    CHILDREN_FOUND_DISK_FULL = auto()


class Reason(Data, frozen=True):
    why: Why
    facts: dict[str, Any] = {}
    """The values that its sentence needs, as JSON has them: lists, and no tuples."""
    cause: "Text" = ""

    def __hash__(self) -> int:
        return hash(self.why)


Text = Reason | str
"""A string is someone else's words: a scheduler's, an exception's, or the operating system's."""


def is_for(text: Text, why: Why) -> bool:
    return isinstance(text, Reason) and text.why is why
