"""What a trial's history holds of a scheduler that pauses and clones it."""

import msgspec

from runward._model import records as r
from runward._model.reports import Row


class Turns(msgspec.Struct, omit_defaults=True):
    """A trial's turns, folded. A turn lasts from one milestone to the next."""

    ended: tuple[r.TurnEnded, ...] = ()
    is_waiting: bool = False
    """The last turn has ended, and the trial has not been given another."""
    held: int | None = None
    """The index of the checkpoint that this turn began with. It is kept for others to clone."""
    cloning: r.CloneStarted | None = None
    clones: tuple[r.CloneStarted, ...] = ()
    is_untried: bool = False
    """The last clone has made no report of its own, so its results are of the donor's config."""

    @property
    def is_fresh_clone(self) -> bool:
        """Whether the trial has been cloned since its last turn ended."""
        return bool(self.clones) and self.clones[-1].attempt > self.ended[-1].row.attempt

    @property
    def milestone(self) -> float:
        """How far the trial has come. A clone is as far as its donor was."""
        if self.is_fresh_clone:
            return self.clones[-1].turn.milestone
        return self.ended[-1].milestone if self.ended else 0.0

    def end(self, record: r.TurnEnded) -> None:
        self.ended, self.is_waiting, self.held = (*self.ended, record), True, None

    def note_validated(self, row: Row) -> None:
        """A validation's metrics join those of the turn that its checkpoint ended."""
        if self.is_waiting and self.ended[-1].row.report == row.report:
            self.ended = (*self.ended[:-1], r.TurnEnded(self.ended[-1].milestone, row))

    def give(self, record: r.TurnGiven, latest: int | None) -> None:
        self.is_waiting = False
        if record.is_repeat:
            self.ended = self.ended[:-1]
        elif self.cloning is None:
            self.held = latest
