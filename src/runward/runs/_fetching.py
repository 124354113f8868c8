"""Copying one of a run's checkpoints, or a file that it has written, to a place of the user's."""

import filecmp
import os
import shutil
from pathlib import Path

from runward._core.ranking import result_checkpoint
from runward._core.training.retention import best
from runward._model.checkpoints import KeptCheckpoint
from runward._model.errors import RunwardError, UsageError
from runward._store import files
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.folder import StrPath, absolute, is_url
from runward._store.ranking import Ranking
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


def chosen_checkpoint(
    snapshot: Snapshot, *, is_best: bool, name: str | None = None
) -> tuple[Snapshot, KeptCheckpoint]:
    """With the run or the trial that has it."""
    snapshot = _best_trial(snapshot, is_best) if snapshot.kind == "sweep" else snapshot
    return snapshot, _chosen(snapshot, is_best, name)


def _is_a_parent(target: Path, typed: StrPath) -> bool:
    """As for `cp`, `.` and `models/` mean a place inside them."""
    return os.fspath(typed).endswith("/") or Path.cwd().is_relative_to(target)


def _written(snapshot: Snapshot, path: str) -> str:
    """A relative path is in the run's working directory, and a trial's in its `{trial_dir}`."""
    mirror, origin = snapshot.folder.mirror, snapshot.training.origin
    if snapshot.kind == "trial" and not os.path.isabs(path):
        return snapshot.folder.locate(f"outputs/{path}")
    return (f"ssh://{mirror.site.name}" if mirror else "") + os.path.join(origin.cwd, path)


def _best_trial(sweep: Snapshot, is_best: bool) -> Snapshot:
    if not is_best:
        raise UsageError(f"{sweep.folder.name} is a sweep: ask for its best, or name a trial")
    if not (ranked := Ranking(sweep).best_first(sweep.trials)):
        raise RunwardError(f"no one trial of {sweep.folder.name} is best: name one")
    return sweep.of(ranked[0][0])


def _chosen(snapshot: Snapshot, is_best: bool, name: str | None) -> KeptCheckpoint:
    run, ranking, objective = snapshot.present(), Ranking(snapshot), snapshot.retention.objective
    kept = {each.manifest.name: each for each in run.checkpoints.values()}
    if not kept:
        raise RunwardError(
            f"{snapshot.folder.name} has no checkpoint. To fetch a file, give its path"
        )
    if name and name not in kept:
        raise UsageError(f"{snapshot.folder.name} has no {name!r}, only {', '.join(kept)}")
    if name:
        return kept[name]
    if is_best and not ranking.objectives:
        if objective is None:
            raise UsageError(
                f"{snapshot.folder.name} has no checkpoint_score_attribute, so none is best. "
                "By default, the latest is taken"
            )
        found = best(kept.values(), objective)
    else:
        found = result_checkpoint(run, ranking.row(snapshot.folder.run) if is_best else None)
    if found is None:
        raise RunwardError(f"no checkpoint of {snapshot.folder.name} has that score")
    return found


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
