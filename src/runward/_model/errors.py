"""Errors that are messages for a person. The CLI prints them without a traceback."""


class RunwardError(RuntimeError):
    """Something that runward can't do, with the cause in the message."""


class UsageError(RunwardError, ValueError):
    """An argument or a setting is wrong. Nothing was started."""


class RunNotFoundError(UsageError):
    """There is no run at that name or path."""


class RunBusyError(RunwardError):
    """Another controller holds the run."""


class LeaseLostError(RunwardError):
    """Another controller has taken the run from this one."""


class RunEndedError(RunwardError):
    """The run has ended, so there is nothing to do."""


class ChangedMeanwhileError(RunwardError):
    """Another launch has changed the project's copy since this one looked at it."""


class StorageError(OSError):
    """The storage at a URL has refused a request, and would do so again."""


class StorageOutageError(StorageError):
    """It stayed out of reach through a whole backoff."""


class JournalError(RunwardError):
    """A journal is damaged, or comes from a newer version."""
