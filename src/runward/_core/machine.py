"""What the machines of all kinds of run share: recording, changing state and ending."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from runward._core import events as e
from runward._core.history import History
from runward._core.instructions import Instruction, Tidy
from runward._core.retry import not_retried
from runward._model import records as r
from runward._model.exit_codes import Exit, Outcome
from runward._model.faults import Failure, Fault
from runward._model.reasons import Text
from runward._model.states import TRANSITIONS, State

Output = r.Record | Instruction
Emit = Callable[[Output], None]


class Machine(ABC):
    """Turns a run's events into records, which it applies to the run's history, and instructions.

    A run ends in three steps. Its outcome is concluded; in SHUTTING_DOWN, whatever is alive or
    pending settles; then the controller tidies. Only after that does it become terminal.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self._now = 0.0
        self._out: list[Output] = []
        self._is_tidying = False

    def handle(self, event: e.Event, now: float) -> list[Output]:
        self._now, self._out = now, []
        if isinstance(event, e.Awaiting) and event.reason != self.history.waiting:
            self._emit(r.Waiting(event.reason))
        if isinstance(event, e.Noticed):
            self._emit(r.Noted(event.warning))
        elif not self._is_tidying:
            self._react(event)
            if self.history.state is State.SHUTTING_DOWN and self._is_settled():
                self._is_tidying = True
                self._finalize_outcome()
                self._emit(Tidy())
        elif isinstance(event, e.Tidied) and self.history.outcome and not self.history.is_terminal:
            self._move(self.history.outcome.final_state)
        return self._out

    @property
    def deadline(self) -> float:
        """When the machine next needs a `Tick`."""
        return math.inf if self._is_tidying else self._next_deadline()

    @property
    def demand(self) -> int:
        """How many children of this run could run at once from now on, if there were room."""
        return 0

    @property
    def wants_room(self) -> bool:
        """Whether `RoomFound` would start a child."""
        return False

    @abstractmethod
    def _react(self, event: e.Event) -> None: ...

    @abstractmethod
    def _is_settled(self) -> bool:
        """Whether nothing of the run is alive, and nothing is left to do."""

    @abstractmethod
    def _next_deadline(self) -> float: ...

    def _finalize_outcome(self) -> None:  # noqa: B027 - most have nothing to add.
        """Add to the outcome what became known while the run was shutting down."""

    def _emit(self, output: Output) -> None:
        if isinstance(output, r.Record):
            self.history.apply(output, self._now)
        self._out.append(output)

    def _move(self, state: State, reason: Text = "") -> None:
        current = self.history.state
        if state is not current:
            assert state in TRANSITIONS[current], f"no move from {current} to {state}"
            self._emit(r.Moved(state, reason))

    def _conclude(self, outcome: Outcome) -> None:
        """The first outcome stands."""
        if self.history.outcome is None:
            self._emit(r.Concluded(outcome))

    def _abort(self, reason: Text) -> None:
        """An abort overrules any other outcome."""
        if not self.history.is_aborting:
            self._emit(r.Concluded(Outcome.of(Exit.ABORTED, reason)))

    def _succeed_all_the_same(self, success: Outcome) -> None:
        """An abort stands, but work that was done before it came must not be done again."""
        earlier = self.history.outcome
        if earlier is None or earlier.status != Exit.SUCCESS:
            self._emit(r.Concluded(success))
        if earlier and earlier.status == Exit.ABORTED:
            self._emit(r.Concluded(earlier))

    def _want_pause(self, wanted: bool) -> None:
        if wanted != self.history.pause_wanted:
            self._emit(r.PauseChanged(wanted))

    def _fail_outright(self, fault: Fault) -> None:
        """End the run for a fault outside its workers. A failure needs an attempt to belong to."""
        if self.history.outcome is None:
            attempt = self.history.open_attempt
            if attempt and attempt.failure:
                self._emit(r.AttemptEnded())
            if self.history.open_attempt is None:
                self._emit(r.AttemptStarted(self.history.next_attempt))
            self._emit(r.AttemptFailed(Failure((fault,)), not_retried(self.history.spent)))
            self._conclude(Outcome.of(fault.exit, fault.summary))
