"""Restoring the parts from the run's checkpoint, and finding the loop that had saved it.

The user's code starts from its top, so it may pass through loops that had ended, and through code
between them. Its reports there are repeats, and what it does to the parts is undone.
"""

import zlib
from pathlib import Path

import torch

from runward._core.experiment import Part as Kind
from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._worker.session import Session
from runward.train._state import files, parts
from runward.train._state.group import Group
from runward.train._state.progress import Progress

_SETTINGS = (Kind.CONFIG, Kind.ARGUMENT, Kind.FIELD)


def experiment_of(session: Session) -> str:
    """A digest that changes with the config or the arguments, and not with an edit."""
    spec = session.launch.spec
    settings = sorted(item for item in spec.experiment.items() if item[0].startswith(_SETTINGS))
    return f"{zlib.crc32(repr((settings, spec.config)).encode()):08x}"


class Resumption:
    """The way back to the place at which a checkpoint was saved."""

    def __init__(
        self, checkpoint: Checkpoint, group: Group, found: dict[str, parts.Part], now: Progress
    ) -> None:
        """Restores the parts. `now` describes them as the code has just made them."""
        self._checkpoint, self._group, self._parts, self._now = checkpoint, group, found, now
        self.saved = self._restore()
        self._is_changed = self.saved.experiment != now.experiment
        self._repeats: float = 0
        """How many of the next reports the run has had already."""
        self._has_passed_a_loop = self.is_over = False
        if not self.saved.is_finite:
            group.tell(
                f"{checkpoint.path} has weights that are not finite. To go on from the checkpoint "
                "before it, delete that folder"
            )

    def has_ended(self, loop: str, limits: list[int | None], is_at_limit: bool) -> bool:
        """Whether the run had left this loop before the checkpoint. If not, it goes on in it."""
        saved = self.saved
        is_earlier = loop in saved.earlier_loops and loop != saved.loop
        is_last = limits == saved.limits and not is_earlier
        if self._is_changed:
            has_ended = is_earlier
        elif is_last:
            has_ended = saved.is_left or saved.reports_after is not None
        else:
            has_ended = is_earlier or is_at_limit
        if not has_ended:
            self._arrive()
            return False
        self._repeats, self._has_passed_a_loop = float("inf"), True
        if is_last:
            self._repeats = saved.reports_after or 0
            if saved.is_left:
                self._group.tell(
                    f"the loop was left at step {saved.step}, and stays left unless the config, "
                    "epochs or max_steps is changed"
                )
            if not self._repeats:
                self._arrive()
        return True

    def is_repeat(self) -> bool:
        """Count a report."""
        if not self._repeats:
            return False
        self._repeats -= 1
        if not self._repeats:
            self._arrive()
        return True

    def _arrive(self) -> None:
        if self._has_passed_a_loop:
            self._restore()
        self._repeats, self.is_over = 0, True

    def _restore(self) -> Progress:
        group, now = self._group, self._now
        with self._checkpoint.as_directory() as folder:
            saved = files.Saved(Path(folder), Path(self._checkpoint.path).name, group.rank)
            saved.check_names(now.parts)
            is_changed = saved.progress.experiment != now.experiment
            for name, part in self._parts.items():
                if saved.progress.workers != group.size and saved.differs_by_rank(name):
                    self._allow_other_size(name, part, saved.progress)
                counts = is_changed or _is_tuned(part)
                saved.restore(name, part, now.settings.get(name, {}) if counts else {}, group.tell)
        return saved.progress

    def _allow_other_size(self, name: str, part: parts.Part, saved: Progress) -> None:
        what = f"was saved by {saved.workers} workers, each with its own"
        if name == files.LOADER and saved.batch:
            raise UsageError(f"the stream's place {what}. Go on with that many, or start again")
        if name == files.GRADIENTS or isinstance(part, parts.PartitionedOptimizer):
            raise UsageError(f"the part {name!r} {what}. Go on with that many, or start again")
        if name != files.LOADER and not isinstance(part, parts.Module):
            self._group.tell(f"the part {name!r} {what}. A rank that had none gets rank 0's")


def _is_tuned(part: parts.Part) -> bool:
    """Other parts may hold a time or an id, so only a change of config shows one to be meant."""
    schedules = torch.optim.lr_scheduler
    kinds = (schedules.LRScheduler, schedules.ReduceLROnPlateau)
    return isinstance(part, parts.Optimizer) or isinstance(part.value, kinds)
