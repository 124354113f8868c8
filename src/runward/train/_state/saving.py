"""Saving the parts: each rank copies what it must write, and a thread writes that."""

import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import PicklingError
from typing import Any, NamedTuple

import torch

from runward._core.group import messages as m
from runward._model.checkpoints import SaveKind, StateSave
from runward._model.errors import UsageError
from runward._model.reports import Row
from runward._store.files import make_folder
from runward._worker.session import Session
from runward.train._state import files, parts, sharded, trees
from runward.train._state.captures import Capture
from runward.train._state.group import Group
from runward.train._state.progress import Progress


class Taken(NamedTuple):
    """All the parts at one moment."""

    captures: dict[str, Capture]
    shards: dict[str, Any]

    @property
    def digests(self) -> dict[str, int]:
        return {name: capture.digest for name, capture in self.captures.items()}

    def witness(self) -> object:
        """A value that changes with the parts, but for the loader's place."""
        own = Capture(
            sharded.local_tensors(self.shards) if self.shards else [], lambda _: True, True
        )
        return self.digests | {files.LOADER: own.digest}

    @property
    def size(self) -> int:
        own = sum(each.nbytes for each in sharded.local_tensors(self.shards)) if self.shards else 0
        return own + sum(capture.size for capture in self.captures.values())


def take(found: dict[str, parts.Part], is_sampled: Callable[[parts.Part], bool]) -> Taken:
    taken = Taken({}, {})
    shapes = cache(lambda: {x.shape for part in found.values() for x in parts.parameters_of(part)})
    for name, part in found.items():
        tree = sharded.split(name, part.get(), taken.shards) if part.is_sharded else part.get()
        try:
            taken.captures[name] = Capture(tree, partial(_is_bulk, part, shapes), is_sampled(part))
        except (TypeError, AttributeError, PicklingError) as error:
            raise UsageError(f"the part {name!r} can't be saved: {error}") from None
    return taken


def _is_bulk(part: parts.Part, shapes: Callable[[], set[torch.Size]], tensor: torch.Tensor) -> bool:
    """Whether a tensor changes all over, if at all, as a parameter or its moving average does."""
    if isinstance(tensor, torch.nn.Parameter) or isinstance(part, parts.Optimizer):
        return True
    return type(part) is parts.Part and tensor.shape in shapes()


class Files:
    """One rank's share of a checkpoint: all of rank 0's parts, and another's that differ."""

    def __init__(
        self, group: Group, taken: Taken, progress: Progress, models: list[str], *, gathers: bool
    ) -> None:
        """With `gathers`, a sharded model's own file has its whole weights."""
        self._rank, self._progress, self._models = group.rank, progress, models
        firsts = group.gather(taken.digests)[0]
        self._captures = {
            name: capture
            for name, capture in taken.captures.items()
            if group.rank == 0 or capture.digest != firsts[name]
        }
        self._shards, self._whole = taken.shards, dict[str, Any]()
        if taken.shards:
            sharded.side_group()
        if gathers and (weights := self._weights(taken.shards)):
            self._whole = sharded.gathered(weights)

    def copy(self) -> None:
        for capture in self._captures.values():
            capture.copy()
        self._shards = sharded.copied(self._shards) if self._shards else {}

    def write(self, folder: Path, kind: SaveKind) -> StateSave | None:
        progress = self._progress
        if self._shards:
            sharded.write(self._shards, make_folder(folder))
            progress.is_finite = files.are_finite(
                sharded.local_tensors(self._weights(self._shards))
            )
        for name in list(self._captures):
            capture = self._captures.pop(name)
            tree = (capture if capture.is_on_cpu else capture.copy()).tree()
            if name in self._models:
                tree = self._with_whole_weights(name, tree)
                progress.is_finite &= files.are_finite(tree)
            files.write_part(folder, name, self._rank, tree)
        if self._rank == 0:
            progress.write(make_folder(folder))
        self._shards, self._whole = {}, {}
        return StateSave(kind, progress.step, not progress.is_finite) if folder.exists() else None

    def _weights(self, shards: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in shards.items() if key.partition("/")[0] in self._models}

    def _with_whole_weights(self, name: str, tree: Any) -> Any:
        return trees.mapped(tree, lambda path, leaf: self._whole.get(f"{name}/{path}", leaf))


class Background:
    """Writes one automatic save at a time, so that at most one copy is held."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread: threading.Thread | None = None

    def start(self, own: Files, row: Row) -> None:
        own.copy()
        self._thread = threading.Thread(target=self._write, args=[own, row], daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """All ranks wait until the last save is committed."""
        if self._thread:
            self._thread.join()
            self._thread = None
            self._session.join(m.Op.SAVED)

    def _write(self, own: Files, row: Row) -> None:
        try:
            self._session.save(row, lambda folder: own.write(folder, SaveKind.AUTOMATIC))
        except BaseException as error:  # torch's `CheckpointException` is no `Exception`.
            self._session.link.send(self._session.unwritten(error))
