"""How a run ended: a number, a name and a reason."""

from enum import IntEnum

from runward._model.data import Data
from runward._model.reasons import Text
from runward._model.states import State


class ExitCode(Data, frozen=True):
    """Why a run ended. `status` is 0 on success, and `name` is for programs to compare."""

    status: int
    name: str
    message: str


class Exit(IntEnum):
    """The catalogue. Numbers from 100 to 199 are AiiDA's, with the same meaning."""

    SUCCESS = 0
    ABORTED = 10
    OUT_OF_MEMORY = 110
    OUT_OF_WALLTIME = 120
    INVALID_ACCOUNT = 131
    NODE_FAILURE = 140
    EXCEPTION = 200
    NONZERO_EXIT = 201
    RANKS_DISAGREE = 202
    STORAGE_FULL = 203
    STORAGE_UNUSABLE = 204
    METRIC_MISSING = 205
    WORKER_LOST = 210
    WORKER_HUNG = 211
    PREEMPTED = 212
    TRIALS_FAILED = 220
    TASKS_FAILED = 221

    # The scheduler refused the job, or took it and can never run it.
    INVALID_QUEUE = 230
    INVALID_QOS = 231
    INVALID_TIME_LIMIT = 232
    INVALID_RESOURCES = 233
    INVALID_OPTION = 234
    INVALID_SCRIPT = 235
    INVALID_DEPENDENCY = 236
    REFUSED_BY_SITE = 237
    NOT_PERMITTED = 238
    SCHEDULER_MISSING = 239

    # The scheduler ended the job.
    LAUNCH_FAILED = 240
    CANCELLED = 241
    LIMIT_EXCEEDED = 242

    SETUP_FAILED = 250
    OUTPUT_MISSING = 251

    def because(self, message: str) -> ExitCode:
        return ExitCode(self.value, self.name, message)


class Outcome(Data, frozen=True):
    """An `ExitCode` as a journal stores it, before its message is put into words."""

    status: int
    name: str
    message: Text

    @classmethod
    def of(cls, exit_: Exit, reason: Text) -> "Outcome":
        return cls(exit_.value, exit_.name, reason)

    @property
    def final_state(self) -> State:
        if self.status == Exit.SUCCESS:
            return State.FINISHED
        return State.ABORTED if self.status == Exit.ABORTED else State.ERRORED
