"""Batch schedulers, as plugins that build commands and parse replies.

`slurm`, `sge`, `pbs`, `lsf` and `direct` are built in. To add another, subclass `Scheduler` and
name the class in the entry-point group `runward.schedulers`.
"""

from runward._model.errors import UsageError
from runward._model.exit_codes import Exit, ExitCode
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import Request
from runward.schedulers._registry import get
from runward.schedulers._replies import QueueFull, SchedulerError
from runward.schedulers._scheduler import Scheduler

__all__ = [
    "Exit",
    "ExitCode",
    "JobStatus",
    "Phase",
    "QueueFull",
    "Request",
    "Scheduler",
    "SchedulerError",
    "UsageError",
    "get",
]
