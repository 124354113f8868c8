"""A trial as a scheduler that pauses trials sees it. All of it comes from the journal."""

import math

from runward._core.history import History
from runward._core.turns import Turns
from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.records import CloneStarted, TurnEnded
from runward._model.reports import Metrics
from runward._model.spec import Objective, TrialSpec
from runward._values.metrics import score


class Member(Data, frozen=True):
    """One trial at one moment. Later records don't change it, so another thread can read it."""

    name: str
    spec: TrialSpec
    has_ended: bool
    is_paused: bool
    """It is between turns, and can be given another."""
    is_pausing: bool
    milestone: float
    turns: tuple[TurnEnded, ...]
    clones: tuple[CloneStarted, ...]
    first_config: Metrics
    checkpoint: Manifest | None
    """The one that its last turn ended with, if that is kept and its config is still the same."""

    @classmethod
    def of(cls, name: str, run: History) -> "Member":
        assert isinstance(run.spec, TrialSpec)
        turns, is_paused = run.turns or Turns(), run.is_between_turns
        held = run.checkpoints.get(-1 if turns.held is None else turns.held)
        checkpoint = run.latest if is_paused else held.manifest if held else None
        return cls(
            name,
            run.spec,
            has_ended=run.outcome is not None,
            is_paused=is_paused,
            is_pausing=run.awaits_turn and not is_paused,
            milestone=turns.milestone,
            turns=turns.ended,
            clones=turns.clones,
            first_config=run.first_spec.config or {},
            checkpoint=None if turns.cloning or turns.is_fresh_clone else checkpoint,
        )

    def turn_at(self, milestone: float) -> TurnEnded | None:
        """The first turn that took the trial so far."""
        return next((turn for turn in self.turns if turn.milestone >= milestone), None)

    def weights_at(self, milestone: float) -> TurnEnded:
        """The same, of the weights that it has now, or else the last turn that those have had."""
        since = self.clones[-1].attempt if self.clones else 0
        turns = [clone.turn for clone in self.clones[-1:]]
        turns += [turn for turn in self.turns if turn.row.attempt >= since]
        return next((turn for turn in turns if turn.milestone >= milestone), turns[-1])

    def score(self, turn: TurnEnded, objective: Objective) -> float:
        """Greater is better."""
        value = score(turn.row.trial_metrics, objective.metric, objective.mode)
        return -math.inf if value is None else value

    def holds_up(self, milestone: float) -> bool:
        """Whether a comparison at this milestone would lack this trial's score."""
        is_behind = self.milestone < milestone or (self.milestone == milestone and self.is_pausing)
        return is_behind and not self.has_ended
