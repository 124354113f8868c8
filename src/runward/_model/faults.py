"""Failures as plain data. A fault befalls a process; a failure is all that ended an attempt."""

import re
from collections.abc import Iterable
from enum import StrEnum

from runward._model.data import Data
from runward._model.exit_codes import Exit, ExitCode
from runward._values.words import name_ranks, one_line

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
    kind: Kind
    exit: Exit
    message: str
    exception: str = ""
    """The exception's type, or empty if nothing was raised."""
    ranks: tuple[int, ...] = ()
    """Those that it befell. Empty for a validation, or for the group as a whole."""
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

    @property
    def headline(self) -> str:
        """One line: 'raised ValueError: bad shape', 'was killed by SIGKILL'."""
        message = one_line(self.message)
        if not self.exception:
            return message
        how = "could not be set up by runward:" if self.exit is Exit.SETUP_FAILED else "raised"
        return f"{how} {self.exception}: {message}" if message else f"{how} {self.exception}"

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
        """Equal for faults that differ only in numbers, paths or addresses."""
        place = f"{self.frames[-1].file}:{self.frames[-1].line}" if self.frames else ""
        how = self.exception or self.signal or self.exit_code or ""
        # Numbers vary in width, so they must go before a long message is cut.
        wording = one_line(_VARIABLE.sub("#", one_line(self.message, limit=1000)))
        return f"{self.exit.name}|{how}|{place}|{wording}"


_VARIABLE = re.compile(
    r"""
      [\w.~:-]*/[^\s'",)]+                          # a path or a URL
    | \b0x[0-9a-f]+ | \b(?=[a-f]*\d)[0-9a-f]{8,}\b  # an address or a hash
    | [-+]?\d+(?:\.\d+)*(?:e[-+]?\d+)? | [-+]?\b(?:nan|inf)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


OUT_OF_TIME = Fault(Kind.PREEMPTED, Exit.OUT_OF_WALLTIME, "the job reached its time limit")
"""For workers, which go on from their last checkpoint. For a batch job it is the user's fault."""


class Failure(Data, frozen=True):
    faults: tuple[Fault, ...]
    """The culprits. The first is the one that was decided on."""
    echoes: tuple[Fault, ...] = ()
    """Connection errors that only followed from the culprits."""

    @property
    def cause(self) -> Fault:
        return self.faults[0]

    @property
    def headline(self) -> str:
        """One line: 'ranks 0-3 raised ValueError: bad shape'."""
        return headline(alike(self.faults)[0])

    @property
    def exit_code(self) -> ExitCode:
        return self.cause.exit.because(self.headline)


def alike(faults: Iterable[Fault]) -> list[list[Fault]]:
    """Group faults by signature, in the order of their first appearance."""
    groups: dict[str, list[Fault]] = {}
    for fault in faults:
        groups.setdefault(fault.signature, []).append(fault)
    return list(groups.values())


def ranks_of(faults: Iterable[Fault]) -> list[int]:
    return sorted(rank for fault in faults for rank in fault.ranks)


def headline(group: list[Fault]) -> str:
    ranks, text = ranks_of(group), group[0].headline
    if len(ranks) > 1 and text.startswith("was "):
        text = "were " + text.removeprefix("was ")
    return f"{name_ranks(ranks)} {text}" if ranks else text
