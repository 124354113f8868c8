"""Copying one of a run's checkpoints, or a file that it has written, to a place of the user's."""

import filecmp
import os
import shutil
from pathlib import Path

from runward._model.errors import RunwardError, UsageError
from runward._store import files
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.choosing import chosen_checkpoint
from runward._store.folder import StrPath, absolute, is_url
from runward._store.snapshot import Snapshot
from runward.runs._elsewhere import fetch_from


def fetch(
    snapshot: Snapshot,
    to: StrPath | None,
    *,
    is_best: bool,
    checkpoint: str | None,
    path: str | None,
) -> Path:
    if is_best + bool(checkpoint) + bool(path) > 1:
        raise UsageError("ask for only one of the best checkpoint, a checkpoint's name and a path")
    if snapshot.kind == "job":
        raise UsageError(
            f"a batch job's outputs are fetched as it ends, to {snapshot.folder.outputs}"
        )
    if path:
        source, name = _written(snapshot, path), os.path.basename(path.rstrip("/"))
    elif not any(run.checkpoints for run in snapshot.tree.values()):
        raise RunwardError(
            f"{snapshot.folder.name} has no checkpoint. To fetch a file, give its path"
        )
    else:
        snapshot, kept = chosen_checkpoint(snapshot, is_best=is_best, name=checkpoint)
        source = snapshot.folder.locate(kept.manifest.location)
        name = f"{snapshot.folder.name.rpartition(':')[2].replace('/', '-')}-{kept.manifest.name}"
    target = Path(absolute(to or name))
    if to and _is_a_parent(target, to):
        target /= name
    if snapshot.folder.mirror and source.startswith("ssh://"):
        from runward._remote.sites import site_at

        fetch_from(site_at(snapshot.folder), source, target)
    else:
        _copy(source, target)
    return target


def _is_a_parent(target: Path, typed: StrPath) -> bool:
    """As for `cp`, `.` and `models/` mean a place inside them."""
    return os.fspath(typed).endswith("/") or Path.cwd().is_relative_to(target)


def _written(snapshot: Snapshot, path: str) -> str:
    """A relative path is in the run's working directory, and a trial's in its `{trial_dir}`."""
    mirror, origin = snapshot.folder.mirror, snapshot.training.origin
    if snapshot.kind == "trial" and not os.path.isabs(path):
        return snapshot.folder.locate(f"outputs/{path}")
    return (f"ssh://{mirror.site.name}" if mirror else "") + os.path.join(origin.cwd, path)


def _copy(source: str, target: Path) -> None:
    draft = files.make_folder(target.parent) / f".{target.name}.partial"
    files.remove(draft)
    if is_url(source) or os.path.isdir(source):
        Checkpoint(source).to_directory(draft)
    else:
        shutil.copy(source, draft)
    if not (target.is_file() or files.names_in(target)):
        draft.rename(target)
        return
    names = [x for x in files.names_below(draft) if not x.endswith("/")] if draft.is_dir() else [""]
    is_same = all(
        (target / x).is_file() and filecmp.cmp(draft / x, target / x, False) for x in names
    )
    files.remove(draft)
    if not is_same:
        raise UsageError(f"{target} exists, and holds something else: choose another place")
