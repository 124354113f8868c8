"""Restoring the parts from the run's checkpoint, and finding the loop that had saved it.

Every checkpoint that a run goes on from was saved within a loop. The user's code starts from its
top, and all that it does on its way back to that loop has been done before. So its reports are left
out, and on arrival the parts are restored again if it has changed them.
"""

import copy
import zlib
from pathlib import Path

from runward._core.experiment import Part as Kind
from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._worker.session import Session
from runward.train._state import files, parts, saving
from runward.train._state.group import Group
from runward.train._state.progress import Limits, Progress
from runward.train._state.schedules import Schedules, is_schedule
from runward.train._state.switches import Switches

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
        self._schedules = Schedules(found)
        generators = {name: x for name, x in found.items() if isinstance(x, parts.Generator)}
        self._as_seeded = {name: copy.deepcopy(x.get()) for name, x in generators.items()}
        self._reseeded: list[str] = []
        self.saved = self._restore(has_arrived=False)
        self.is_changed = self.saved.experiment != now.experiment
        self._restored = self._witness()
        self._left_before, self._first_reports = [*self.saved.left_before], self.saved.first_reports
        self._has_passed_a_loop = False
        if not self.saved.is_finite:
            group.tell(
                f"{checkpoint.path} has weights that are not finite. To go on from the checkpoint "
                "before it, delete that folder"
            )

    def follow_new_seed(self) -> None:
        """The generators that the code has seeded otherwise too begin as it made them."""
        now, then = self._now.settings, self.saved.settings
        changed = [name for name in self._as_seeded if now[name] != then.get(name)]
        self._reseeded = self._group.gather(changed)[0]
        self._reseed()
        self._restored = self._witness()

    def passes(self, limits: Limits) -> bool:
        """Whether this is a loop that had ended before the one that saved. If not, it is that one.

        Loops are known by their limits and their order, which no edit of other lines changes.
        """
        saved, left = self.saved, self._left_before
        if limits in left:
            left.remove(limits)
        elif limits == saved.limits or saved.is_first_loop or not (saved.is_at(limits) or left):
            self._arrive()
            return False
        elif not saved.is_at(limits):  # It has other limits now.
            del left[0]
        self._has_passed_a_loop = True
        return True

    def is_only_resized(self, limits: Limits) -> bool:
        """Whether this is the loop that saved, with the same config, in a group of another size."""
        saved = self.saved
        is_same_loop = limits == saved.limits and saved.micro_batches is not None
        return is_same_loop and not self.is_changed and saved.workers != self._group.size

    def is_repeat(self) -> bool:
        """Count a report."""
        self._first_reports -= 1
        return self._has_passed_a_loop or self._first_reports >= 0

    def check_not_lost(self) -> None:
        """For code that has ended, and never arrived."""
        if self._has_passed_a_loop:
            saved = self.saved
            raise UsageError(
                f"the run is at step {saved.step}, in a loop with epochs={saved.limits[0]} and "
                f"max_steps={saved.limits[1]}, and the code has ended without coming back to it. "
                "Keep that loop and those before it, or start again with fresh=True (--fresh)"
            )

    def _arrive(self) -> None:
        is_whole = self._is_whole and self._witness() == self._restored
        if not all(self._group.gather(is_whole)):
            self._restore(has_arrived=True)
            self._reseed()

    def _reseed(self) -> None:
        for name in self._reseeded:
            self._parts[name].set(self._as_seeded[name])

    def _witness(self) -> object:
        return saving.take(self._parts, lambda _: True).witness()

    def _restore(self, *, has_arrived: bool) -> Progress:
        group, now, self._is_whole = self._group, self._now, True
        with self._checkpoint.as_directory() as folder:
            saved = files.Saved(Path(folder), Path(self._checkpoint.path).name, group.rank)
            saved.check_names(now.parts)
            is_changed = saved.progress.experiment != now.experiment
            switches = self._parts[files.SWITCHES]
            assert isinstance(switches, Switches)
            for name, part in {files.SWITCHES: switches, **self._parts}.items():
                if saved.progress.workers != group.size and saved.differs_by_rank(name):
                    self._allow_other_size(name, part, saved.progress)
                if switches.lacks_groups(name) and not has_arrived:  # The code may yet add them.
                    self._is_whole = False
                    continue
                switches.add_groups(name)
                # Others may hold a time or an id, so their changes count only with a new config.
                counts = is_changed or isinstance(part, parts.Optimizer) or is_schedule(part)
                saved.restore(name, part, now.settings.get(name, {}) if counts else {}, group.tell)
        if self._is_whole:
            self._schedules.follow_changes(saved.progress, now, group.tell)
        return saved.progress

    def _allow_other_size(self, name: str, part: parts.Part, saved: Progress) -> None:
        what = f"was saved by {saved.workers} workers, each with its own"
        if name == files.LOADER and saved.batch:
            raise UsageError(f"the stream's place {what}. Go on with that many, or start again")
        if name == files.GRADIENTS or isinstance(part, parts.PartitionedOptimizer):
            raise UsageError(f"the part {name!r} {what}. Go on with that many, or start again")
        if name in saved.parts and not isinstance(part, parts.Module):
            self._group.tell(f"the part {name!r} {what}. A rank that had none gets rank 0's")
