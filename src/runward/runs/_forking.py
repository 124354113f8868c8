"""From what a person gives as `start_from` to files that the new run holds itself."""

import os
from pathlib import Path

from msgspec.structs import replace

from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.spec import StartingPoint, TrainSpec
from runward._model.states import State
from runward._store import files
from runward._store.chains import awaited_by
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.folder import Folder, StrPath, absolute, is_run, is_url
from runward._store.snapshot import Snapshot
from runward._values.arguments import filled
from runward._values.fingerprint import digest
from runward.runs._fetching import chosen_checkpoint
from runward.runs._reading import locate, read
from runward.runs._run import Run

StartFrom = StrPath | Run | Checkpoint


class StartingFiles:
    """A folder in `code`. It is a copy: through hard links, a fork could overwrite its source."""

    def __init__(self, source: str) -> None:
        self.name, self._source = f"{os.urandom(8).hex()}.start", source

    def save(self, folder: Folder) -> None:
        Checkpoint(self._source).to_directory(target := folder.code / self.name)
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
        return _found(asked, folder, spec)
    except RunwardError:
        if own:
            return own, []
        raise


def _found(
    asked: str, folder: Folder, spec: TrainSpec
) -> tuple[StartingPoint, list[StartingFiles]]:
    if is_url(asked):
        return _of_files(asked, asked)
    name, is_best = asked.removesuffix(":best"), asked.endswith(":best")
    try:
        source = locate(name, folder.root.parent)
    except RunNotFoundError:
        path = Path(absolute(asked))
        if not files.names_in(path) or folder.root.resolve().is_relative_to(path.resolve()):
            raise UsageError(
                f"start_from is {asked!r}, which is no run, and no folder of a checkpoint's files"
            ) from None
        return _of_files(asked, str(path))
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
    manifest, locate_in = kept.manifest, snapshot.folder.locate
    start, held = _of_files(asked, locate_in(manifest.location))
    version = digest(f"{snapshot.training.token} {snapshot.folder.run} {manifest.index}")
    start = replace(start, version=version, is_aside=not manifest.is_resumable)
    found = (each.manifest for each in snapshot.present().checkpoints.values())
    if start.is_aside and not is_best and (earlier := [x for x in found if x.is_resumable]):
        held.append(StartingFiles(locate_in(earlier[-1].location)))
        start = replace(start, resume_code=held[-1].name)
    return start, held


def _of_files(asked: str, source: str) -> tuple[StartingPoint, list[StartingFiles]]:
    held = StartingFiles(source)
    return StartingPoint(asked, source, held.name), [held]
