"""Retry budgets, and the decisions that spend them. `_core.retry` makes the decisions."""

from enum import StrEnum
from random import Random

from msgspec.structs import replace

from runward._model.data import Data
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind


class Backoff(Data, frozen=True):
    first_s: float
    max_s: float
    tries: int | None = None

    def delay_s(self, failures: int, random: Random) -> float:
        """The wait after this many failures in a row. Jitter takes up to a quarter off."""
        full_s = min(self.first_s * 2.0 ** min(failures - 1, 32), self.max_s)
        return full_s * random.uniform(0.75, 1.0)

    def is_spent(self, failures: int) -> bool:
        return self.tries is not None and failures >= self.tries


class RetryPolicy(Data, frozen=True):
    """Budgets of -1 have no limit."""

    max_failures: int = 3
    max_preemptions: int = -1
    max_continuations: int = 0
    """Past a scheduler's time limit."""
    exit_codes: tuple[int, ...] = ()
    out_of_memory: bool = False
    any_error: bool = False

    @property
    def restarts_any_script(self) -> bool:
        """Whether the user has asked for restarts, and so has said that the script can resume."""
        return self.any_error and self.max_failures != 0

    def covers(self, fault: Fault) -> bool:
        if fault.kind is Kind.REFUSED:
            return False
        if fault.kind is not Kind.USER or fault.retry_wanted or self.any_error:
            return True
        if fault.exit is Exit.OUT_OF_MEMORY:
            return self.out_of_memory
        return fault.exit_code in self.exit_codes


class Spent(Data, frozen=True):
    """How much of the policy's budgets is gone."""

    failures: int = 0
    preemptions: int = 0
    continuations: int = 0
    since_progress: tuple[str, ...] = ()
    """The signature of each failure since the run last made progress."""
    suspects: tuple[str, ...] = ()
    """The nodes that have lost workers."""
    bad_nodes: tuple[str, ...] = ()

    def avoiding(self, node: str) -> "Spent":
        return replace(self, bad_nodes=(*self.bad_nodes, node)) if node else self

    def forgiving(self) -> "Spent":
        """A person who asks for a size gives the nodes that the run has left another chance."""
        return replace(self, suspects=(), bad_nodes=())

    def after_progress(self) -> "Spent":
        return replace(self, since_progress=()) if self.since_progress else self


class Verdict(StrEnum):
    RESTART = "restart"
    NOT_RETRIED = "not_retried"
    REPEATED = "repeated"
    OUT_OF_FAILURES = "out_of_failures"
    OUT_OF_PREEMPTIONS = "out_of_preemptions"
    OUT_OF_CONTINUATIONS = "out_of_continuations"
    NO_PROGRESS = "no_progress"
    NODES_UNSTEADY = "nodes_unsteady"
    CANNOT_RESUME = "cannot_resume"
    PAUSE = "pause"


class Decision(Data, frozen=True):
    verdict: Verdict
    spent: Spent
    delay_s: float = 0.0
    moves: bool = False
    """The restart is to be on other nodes."""

    @property
    def restarts(self) -> bool:
        return self.verdict is Verdict.RESTART

    @property
    def gives_up(self) -> bool:
        return self.verdict not in (Verdict.RESTART, Verdict.PAUSE)
