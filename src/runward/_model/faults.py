"""Failures as plain data. A fault is one process's, and a failure is all that ended an attempt."""

import re
from collections.abc import Iterable
from enum import StrEnum

from runward._model.data import Data
from runward._model.exit_codes import Exit, Outcome
from runward._model.reasons import Reason, Text, Why

CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
"""Signals that a process brings on itself."""


class Kind(StrEnum):
    """What the retry policy needs to know of a fault."""

    USER = "user"
    LOST = "lost"
    TRANSPORT = "transport"
    """A peer went away. With no other cause this is a lost worker; else it is only an echo."""
    PREEMPTED = "preempted"
    REFUSED = "refused"
    OUTAGE = "outage"
    """The checkpoints' storage stayed out of reach through a whole backoff."""


class Frame(Data, frozen=True):
    """One line of a traceback."""

    file: str
    line: int
    function: str
    source: str = ""


class Fault(Data, frozen=True):
    """How a process, a group or a job went wrong."""

    kind: Kind
    exit: Exit
    message: Text
    exception: str = ""
    """The exception's type, or empty if nothing was raised."""
    ranks: tuple[int, ...] = ()
    """The ranks that had this fault. Empty for a validation, or for the group as a whole."""
    frames: tuple[Frame, ...] = ()
    traceback: str = ""
    """From the user's first frame. For a hang, where the ranks stood."""
    full_traceback: str = ""
    exit_code: int | None = None
    signal: str | None = None
    output: str = ""
    """The last lines printed by a process that ended with no exception."""
    retry_wanted: bool = False
    """`retry_on` names this exception. Only the process that raised it can tell."""
    is_hardware: bool = False
    """It points at the node's GPUs or their links."""
    is_timeout: bool = False
    """The rank waited in a collective for others that never came."""
    node: str = ""
    """The one node that it happened on, where that is worth telling."""
    of_worker: bool = False
    """It is that of a map's worker, which is in no group, and so has no rank."""

    @property
    def summary(self) -> Reason:
        """The facts that fit in one line, without the ranks."""
        in_setup = self.exit is Exit.SETUP_FAILED
        return Why.FAULT(self.message, exception=self.exception, in_setup=in_setup)

    @property
    def is_time_limit(self) -> bool:
        """Whether workers lost their nodes to the time limit of the job that held them."""
        return self.kind is Kind.PREEMPTED and self.exit is Exit.OUT_OF_WALLTIME

    @property
    def is_external(self) -> bool:
        """Whether it came from the machine, the storage or the scheduler, and not from the code."""
        if self.exit in (
            Exit.STORAGE_FULL,
            Exit.STORAGE_UNUSABLE,
            Exit.CANCELLED,
            Exit.SETUP_FAILED,
        ):
            return True
        is_own = self.signal in CRASHES or self.exit in (Exit.WORKER_HUNG, Exit.OUT_OF_WALLTIME)
        return self.kind is not Kind.USER and not is_own

    @property
    def signature(self) -> str:
        """A text that is equal for faults that differ only in numbers, paths or addresses."""
        place = f"{self.frames[-1].file}:{self.frames[-1].line}" if self.frames else ""
        how = self.exception or self.signal or self.exit_code or ""
        text = self.message.why if isinstance(self.message, Reason) else self.message
        # Numbers vary in width, so they must go before a long message is cut.
        wording = _VARIABLE.sub("#", text.strip().partition("\n")[0][:1000])[:200]
        return f"{self.exit.name}|{how}|{place}|{wording}"


_VARIABLE = re.compile(
    r"""
      [\w.~:-]*/[^\s'",)]+                          # a path or a URL
    | \b0x[0-9a-f]+ | \b(?=[a-f]*\d)[0-9a-f]{8,}\b  # an address or a hash
    | [-+]?\d+(?:\.\d+)*(?:e[-+]?\d+)? | [-+]?\b(?:nan|inf)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


OUT_OF_TIME = Fault(Kind.PREEMPTED, Exit.OUT_OF_WALLTIME, Why.TIME_LIMIT_REACHED())
"""The fault of workers whose job met its time limit. They go on from their last checkpoint."""


class Failure(Data, frozen=True):
    faults: tuple[Fault, ...]
    """The root causes. The retry policy decides on the first."""
    echoes: tuple[Fault, ...] = ()
    """Connection errors that only followed from the root causes."""

    @property
    def cause(self) -> Fault:
        return self.faults[0]

    @property
    def summary(self) -> Reason:
        """The first root cause, with all the ranks that failed in that way."""
        return summary_of(alike(self.faults)[0])

    @property
    def outcome(self) -> Outcome:
        return Outcome.of(self.cause.exit, self.summary)


def alike(faults: Iterable[Fault]) -> list[list[Fault]]:
    """Group faults by signature, in the order of their first appearance."""
    groups: dict[str, list[Fault]] = {}
    for fault in faults:
        groups.setdefault(fault.signature, []).append(fault)
    return list(groups.values())


def ranks_of(faults: Iterable[Fault]) -> list[int]:
    return sorted(rank for fault in faults for rank in fault.ranks)


def summary_of(group: list[Fault]) -> Reason:
    first = group[0].summary
    who = {"of_worker": True} if group[0].of_worker else {"ranks": ranks_of(group)}
    return Why.FAULT(first.cause, **first.facts, **who)
