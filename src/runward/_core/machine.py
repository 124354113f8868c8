"""What the machines of a training run, a sweep and a job share: recording, moving and ending."""

import math
from abc import ABC, abstractmethod

from runward._core import events as e
from runward._core.history import History
from runward._core.instructions import Instruction, Tidy
from runward._core.retry import not_retried
from runward._model import records as r
from runward._model.exit_codes import ExitCode, final_state
from runward._model.faults import Failure, Fault
from runward._model.states import TRANSITIONS, State

Output = r.Record | Instruction


class Machine(ABC):
    """Turns events into records, which it applies to its history, and instructions.

    A run ends in three steps. Its outcome is concluded; in SHUTTING_DOWN, whatever is alive or
    pending settles; then the controller tidies. Only after that does it become terminal.
    """

    _on_dismissal: e.Event = e.AbortRequested("the caller gave up", force=True)
    """Local workers can't outlive their controller."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._now = 0.0
        self._out: list[Output] = []
        self._tidying = False

    def handle(self, event: e.Event, now: float) -> list[Output]:
        self._now, self._out = now, []
        if isinstance(event, e.Awaiting) and event.reason != self.history.waiting:
            self._record(r.Waiting(event.reason))
        if self._tidying:
            if isinstance(event, e.Tidied) and not self.history.is_terminal:
                assert self.history.outcome is not None
                self._move(final_state(self.history.outcome))
            return self._out
        self._react(self._on_dismissal if isinstance(event, e.Dismissed) else event)
        if self.history.state is State.SHUTTING_DOWN and self._is_settled():
            self._tidying = True
            self._sum_up()
            self._do(Tidy())
        return self._out

    @property
    def deadline(self) -> float:
        """When the machine next needs a `Tick`."""
        return math.inf if self._tidying else self._next_deadline()

    @abstractmethod
    def _react(self, event: e.Event) -> None: ...

    @abstractmethod
    def _is_settled(self) -> bool:
        """Nothing is alive, and nothing is left to do."""

    @abstractmethod
    def _next_deadline(self) -> float: ...

    def _sum_up(self) -> None:  # noqa: B027 - most have nothing to add.
        """The last chance to word the outcome."""

    def _record(self, record: r.Record) -> None:
        self.history.apply(record, self._now)
        self._out.append(record)

    def _do(self, instruction: Instruction) -> None:
        self._out.append(instruction)

    def _move(self, state: State, reason: str = "") -> None:
        current = self.history.state
        if state is not current:
            assert state in TRANSITIONS[current], f"no move from {current} to {state}"
            self._record(r.Moved(state, reason))

    def _conclude(self, outcome: ExitCode, *, overrule: bool = False) -> None:
        """The first outcome stands, unless an abort overrules it."""
        known = self.history.outcome
        if known is None or (overrule and known.status != outcome.status):
            self._record(r.Concluded(outcome))

    def _succeed_all_the_same(self, success: ExitCode) -> None:
        """An abort stands, but work that was done before it came must not be done again."""
        aborted = self.history.outcome if self.history.is_aborting else None
        self._conclude(success, overrule=True)
        if aborted:
            self._conclude(aborted, overrule=True)

    def _want_pause(self, wanted: bool) -> None:
        if wanted != self.history.pause_wanted:
            self._record(r.PauseChanged(wanted))

    def _fail_outright(self, fault: Fault) -> None:
        """End the run for a fault outside its workers. A failure needs an attempt to belong to."""
        if self.history.outcome is None:
            attempt = self.history.open_attempt
            if attempt and attempt.failure:
                self._record(r.AttemptEnded())
            if self.history.open_attempt is None:
                self._record(r.AttemptStarted(self.history.next_attempt))
            self._record(r.AttemptFailed(Failure((fault,)), not_retried(self.history.spent)))
            self._conclude(fault.exit.because(fault.headline))
