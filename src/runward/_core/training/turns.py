"""A trial's side of pausing and cloning: when its turn ends, and what it needs to go on."""

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.machine import Emit
from runward._model import records as r
from runward._model.reasons import Why
from runward._model.reports import Row


class TurnTaking:
    """Records a trial's turns, and has a clone's checkpoint copied before its workers start."""

    def __init__(self, history: History, emit: Emit) -> None:
        self._history, self._emit = history, emit
        self.needs_room = False
        """The trial has been given a turn, and has not been admitted again."""
        self.is_copying = False

    def end_turn(self, milestone: float, row: Row) -> bool:
        """Returns False for a milestone that the trial has passed, as after a restart."""
        turns = self._history.turns
        if turns and (turns.is_waiting or milestone <= turns.milestone):
            return False
        self._emit(r.TurnEnded(milestone, row))
        return True

    def take_turn(self, clone: r.CloneStarted | None) -> None:
        history, self.needs_room = self._history, True
        if clone:
            self._emit(replace(clone, attempt=history.next_attempt, index=history.next_index))
        elif history.latest is None:
            self._emit(r.Noted(Why.PAUSED_UNSAVED()))
        self._emit(r.TurnGiven())

    def repeat_unsaved_turn(self) -> None:
        """A fault between the verdict and the save would part a score from its checkpoint."""
        history = self._history
        if history.turns and history.awaits_turn and not history.attempts[-1].saved_to_stop:
            saved = history.latest.row.report if history.latest else 0
            if saved < history.turns.ended[-1].row.report:
                self._emit(r.TurnGiven(is_repeat=True))

    def holds_start_back(self) -> bool:
        """Whether the workers must wait. A copy that they wait for is ordered now."""
        turns = self._history.turns
        if turns and turns.cloning and not self.is_copying:
            self.is_copying = True
            self._emit(i.CopyCheckpoint(turns.cloning))
        return self.is_copying or self.needs_room or self._history.awaits_turn

    def finish_copying(self, event: e.CheckpointCopied) -> None:
        turns, self.is_copying = self._history.turns, False
        assert turns is not None
        assert turns.cloning is not None
        if event.manifest is None:
            donor, checkpoint = turns.cloning.donor, turns.cloning.manifest.name
            self._emit(r.Noted(Why.NOT_CLONED(donor=donor, checkpoint=checkpoint)))
            self._emit(r.CloneAbandoned())
        else:
            self._emit(r.CheckpointCommitted(event.manifest))
