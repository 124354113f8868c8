"""From what a person gives as `start_from` to files that the new run holds itself."""

import os
import shutil
from pathlib import Path

from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.spec import StartingPoint, TrainSpec
from runward._model.states import State
from runward._store import files
from runward._store.chains import awaited_by
from runward._store.checkpoints import ranks
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.checkpoints.pins import owner_of, pinned
from runward._store.folder import Folder, StrPath, absolute, is_run, is_url
from runward._store.snapshot import Snapshot
from runward._values.arguments import filled
from runward.runs._fetching import chosen_checkpoint
from runward.runs._reading import locate, read
from runward.runs._run import Run

StartFrom = StrPath | Run | Checkpoint


class StartingFiles:
    """A folder in `code`: hard links to a run's checkpoint, or a copy of anything else."""

    def __init__(self, source: str) -> None:
        self.name, self._source = f"{os.urandom(8).hex()}.start", source

    def save(self, folder: Folder) -> None:
        target, source = folder.code / self.name, Path(self._source)
        if is_url(self._source):
            Checkpoint(self._source).to_directory(target)
        elif owner_of(source):
            with pinned(source):
                names = files.without_drafts(files.names_below(source))
                ranks.link(source, files.make_folder(target), {name: name for name in names})
        else:
            shutil.copytree(source, target)
        files.seal_tree(target)


def text_of(start_from: StartFrom) -> str:
    return (
        start_from.path
        if isinstance(start_from, Run | Checkpoint)
        else filled("start_from", start_from)
    )


def starting_point(
    asked: str | None, folder: Folder, spec: TrainSpec, *, fresh: bool
) -> tuple[StartingPoint | None, list[StartingFiles]]:
    """A run that has results keeps the files that it began with, whatever the source has now."""
    if asked is None:
        return None, []
    if "site" in spec.backend:
        raise UsageError("a run that is launched on a host can't have start_from: log in there")
    earlier = Snapshot.read(folder).tree if is_run(folder.root) and not fresh else None
    own = earlier.root.spec.training.start_from if earlier and earlier.root.spec.training else None
    own = own if own and own.asked == asked else None
    if own and earlier and (earlier.has_results or not earlier.root.is_terminal):
        return own, []
    try:
        source = _source_of(asked, folder, spec)
    except RunwardError:
        if own:
            return own, []
        raise
    found = StartingFiles(source)
    return StartingPoint(asked, source, found.name), [found]


def _source_of(asked: str, folder: Folder, spec: TrainSpec) -> str:
    if is_url(asked):
        return asked
    name, is_best = asked.removesuffix(":best"), asked.endswith(":best")
    try:
        source = locate(name, folder.root.parent)
    except RunNotFoundError:
        path = Path(absolute(asked))
        if not files.names_in(path) or folder.root.resolve().is_relative_to(path.resolve()):
            raise UsageError(
                f"start_from is {asked!r}, which is no run, and no folder of a checkpoint's files"
            ) from None
        return str(path)
    if source.root == folder.root:
        raise UsageError(f"{folder.name} can't start from itself: give the new run another name")
    snapshot = read(source)
    is_awaited = source.root in (each.root for each in awaited_by(folder, spec))
    if is_awaited and snapshot.tree.root.state is not State.FINISHED:
        raise UsageError(
            f"start_from takes its checkpoint now, and {source.name} has not finished. "
            f"First wait for it: runward wait {source.handle}"
        )
    if snapshot.kind in ("job", "map"):
        raise UsageError(f"{source.name} is a {snapshot.kind}, and has no checkpoint to start from")
    snapshot, kept = chosen_checkpoint(snapshot, is_best=is_best)
    return snapshot.folder.locate(kept.manifest.location)
