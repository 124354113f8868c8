"""A checkpoint's files: `NAME.pt` for rank 0's parts, and `NAME.rank-N.pt` where one differs."""

import types
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from runward._core.changes import kept_changes
from runward._model.errors import UsageError
from runward._store import files
from runward.train._state import parts, sharded, trees
from runward.train._state.progress import FILE, Progress

OURS = SWITCHES, GRADIENTS, LOADER = "other-changes", "pending-gradients", "loader-state"
"""Parts of our own, under names that no user's can have. They are written only if not empty."""

_PICKLE = types.ModuleType("pickle")
vars(_PICKLE).update(Pickler=cloudpickle.Pickler)
_ADVICE = "Give it back as it was, or start again with fresh=True (--fresh) or under another name"


def write_part(folder: Path, name: str, rank: int, tree: Any) -> None:
    if not (name in OURS and rank == 0 and not tree):
        with _path(files.make_folder(folder), name, rank).open("wb") as file:
            torch.save(tree, file, pickle_module=_PICKLE)


def are_finite(weights: Any) -> bool:
    """A mask may hold infinities, but never a NaN or a positive one. Summing needs no memory."""
    tensors = (x for _, x in trees.leaves(weights) if isinstance(x, torch.Tensor) and x.numel())
    return all(x.max() < torch.inf for x in tensors if x.is_floating_point() and x.itemsize > 1)


def numbers_of(tree: Any) -> dict[str, float]:
    found = ((path, _number(path, leaf)) for path, leaf in trees.leaves(tree))
    return {path: number for path, number in found if number is not None}


class Saved:
    """A checkpoint's folder, as one rank restores from it."""

    def __init__(self, folder: Path, name: str, rank: int) -> None:
        self._folder, self._name, self._rank = folder, name, rank
        if not (folder / FILE).exists():
            raise UsageError(
                f"the run would go on from {name}, which no State has saved. To train with one, "
                "start again with fresh=True (--fresh) or under another name"
            )
        self.progress = Progress.read(folder)

    def check_names(self, names: Collection[str]) -> None:
        if new := [name for name in names if name not in self.progress.parts]:
            raise UsageError(
                f"the part {new[0]!r} is new: {self._name} has {', '.join(self.progress.parts)}. "
                "Leave it out, or start again with fresh=True (--fresh) or under another name"
            )
        if gone := [name for name in self.progress.parts if name not in names]:
            raise UsageError(f"the part {gone[0]!r} of {self._name} is missing. {_ADVICE}")

    def differs_by_rank(self, name: str) -> bool:
        return any(self._folder.glob(f"{name}.rank-*.pt"))

    def read(self, name: str) -> Any:
        """A rank that the run didn't have then gets rank 0's."""
        for path in (_path(self._folder, name, self._rank), _path(self._folder, name, 0)):
            if path.exists():
                return torch.load(path, map_location="cpu", weights_only=False)
        if name in OURS:
            return {}
        raise UsageError(f"{path} is gone. Delete its folder, and the run goes on without it")

    def restore(
        self,
        name: str,
        part: parts.Part,
        settings: Mapping[str, float],
        tell: Callable[[str], None],
    ) -> None:
        """`settings` are the numbers in which the code's present value wins over the saved one."""
        saved = self.read(name)
        try:
            if part.is_sharded and (self._folder / sharded.FOLDER).exists():
                saved = sharded.read(name, part, saved, self._folder)
            if misfit := part.misfit(saved):
                raise ValueError(misfit)
            part.set(self._with_changes(name, saved, settings, tell))
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            why = f"{error} was not saved" if isinstance(error, KeyError) else error
            message = f"the part {name!r} doesn't fit {self._name}: {why}. {_ADVICE}"
            raise UsageError(message) from None

    def _with_changes(
        self, name: str, saved: Any, now: Mapping[str, float], tell: Callable[[str], None]
    ) -> Any:
        if not now or now == (then := self.progress.settings.get(name, {})):
            return saved
        numbers = numbers_of(saved)
        changed = kept_changes(then, now, numbers)
        for path in sorted(changed):
            if path.endswith("/lr"):
                tell(f"{name} goes on with lr={changed[path]:g}, and not {numbers[path]:g}")

        def change(path: str, leaf: Any) -> Any:
            value = changed.get(path, leaf)
            return leaf.new_tensor(value) if path in changed and torch.is_tensor(leaf) else value

        return trees.mapped(saved, change)


def _path(folder: Path, name: str, rank: int) -> Path:
    return folder / (f"{name}.rank-{rank}.pt" if rank else f"{name}.pt")


def _number(path: str, leaf: Any) -> float | None:
    if isinstance(leaf, int | float):
        return leaf
    is_rate = "lr" in path and torch.is_tensor(leaf) and leaf.ndim == 0
    return float(leaf) if is_rate else None
