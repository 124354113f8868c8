"""Which files in a run's folder are runward's, and removing them so that a kill strands none.

The journal leaves the folder last, in one rename, and is removed after the folder. Until then it
is the sign by which the next clean-up finds what is left.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from runward._model.records import ROOT
from runward._store import files
from runward._store.code.source import holds_only_copies
from runward._store.folder import is_run
from runward._store.mirror import RECORD, read_mirror
from runward._store.snapshot import Snapshot

OF_A_JOB = r"script|attempt-\d+\.(sh|out|err|log|claim|outcome|starts|tasks)|\..+\.direct(\.sh)?"
OF_RESULTS = r"index-\d+\.jsonl|worker_[^/]+\.msgpack"
_HEX = "[0-9a-f]+"
_OF_EACH_PART = {
    "logs": r"(rank-\d+|validation-.+)\.log|attempt-\d+\.(out|err|log)",
    "metrics": r"rank-\d+\.jsonl",
    "job": OF_A_JOB,
    "views/rank-*": rf"{_HEX}\.start",
    ".": r"error\.txt|polled|mailbox|returned-\d+-\w+\.(json|pickle|txt)",
}
_OF_THE_ROOT = {
    "code": rf"{_HEX}\.(pickle|start|source)|\.uses",
    "provenance": rf"{_HEX}\.(json|diff|py)",
    "results": OF_RESULTS,
    ".": r"requests|standby|awaited-by|\.was-a-run|deleted\.txt|controller\.log",
}
"""By folder, the names that are runward's. So is every draft in these folders."""
_OF_TRACKERS = {".": r"rank-\d+\.jsonl|(mlflow|wandb)-[0-9a-f]+(-\d+)?\.(json|points|place)"}
_FOLDERS = (
    *("checkpoints", "manifests", "inventory", "outputs", "job/work", "views/rank-*", "views"),
    *("logs", "metrics", "job", "code", "provenance", "results"),
)
_REMOVED = ".removed-journal"
_WAS_A_RUN = ".was-a-run"
"""Tells what an earlier run's program has saved from what a person has prepared for a new run."""
_TAKEN_OVER = ("checkpoints", "manifests", "staging", "outputs", "job", "tensorboard")
"""What a run or a trial would write to, read from or clear away."""


def own_files(snapshot: Snapshot) -> list[Path]:
    """All of runward's in the run's folder, but for the checkpoints and the journal."""
    root = snapshot.folder.root
    own = [x for name in snapshot.tree for x in _named_in(root / name, _OF_EACH_PART)]
    own += _named_in(root, _OF_THE_ROOT)
    own += (x for folder in _trackers_of(snapshot) for x in _named_in(folder, _OF_TRACKERS))
    own = [x for x in own if x.suffix != ".source" or holds_only_copies(x)]
    return [x for x in dict.fromkeys(own) if _is_inside(x, root)]


def remove_files(snapshot: Snapshot, paths: Iterable[Path]) -> None:
    """Remove these, and the emptied folders. Half a snapshot would pass for a user's files."""
    for path in paths:
        files.remove(path.rename(files.draft_of(path)) if path.suffix == ".source" else path)
    root = snapshot.folder.root
    folders = [x for name in snapshot.tree for each in _FOLDERS for x in (root / name).glob(each)]
    folders += reversed(_trackers_of(snapshot))
    for folder in (*folders, *(root / name for name in snapshot.tree if name != ROOT)):
        with suppress(OSError):  # Only if it is empty.
            if _is_inside(folder, root):
                folder.rmdir()


def remove_journal(root: Path) -> list[str]:
    """End the run's existence. Returns where others' files are left, if any are."""
    files.remove_tree(removed := _removed_journal(root))  # That of an earlier run of this name.
    (root / "journal").rename(removed)
    return finish(root)


def unfinished(home: Path) -> list[Path]:
    """The folders of this user's runs whose removal was cut short once they had no journal."""
    found = (x for x in home.glob(f".?*{_REMOVED}") if x.lstat().st_uid == os.geteuid())
    return [home / each.name[1:].removesuffix(_REMOVED) for each in found]


def finish(root: Path) -> list[str]:
    """Do what is left of `remove_journal`, if anything is. A new run may have the name by now."""
    if not (removed := _removed_journal(root)).exists():
        return []
    left = None if is_run(root) else _vacate(root)
    files.remove_tree(removed)
    return [str(left)] if left else []


def in_the_way(root: Path) -> str | None:
    """What a new run would take for its own, in a folder that is no run."""
    names = files.names_in(root)
    for name in names:
        is_trial = re.fullmatch(r"trial_\d+", name) or (
            name != "code" and any(os.path.lexists(root / name / x) for x in _TAKEN_OVER)
        )
        if is_trial or name in _TAKEN_OVER:
            return name
    return next(_programs_own(names), None) if _WAS_A_RUN in names else None


def bytes_freed_by(paths: Iterable[Path]) -> int:
    """A file that has a hard link elsewhere frees nothing."""
    found = [os.lstat(x) for x in _below(paths) if os.path.lexists(x)]
    links = Counter(each.st_ino for each in found)
    return sum({x.st_ino: x.st_size for x in found if links[x.st_ino] >= x.st_nlink}.values())


def _vacate(root: Path) -> Path | None:
    """What a person has saved in a mirror is moved aside, or it would be in the next one's way."""
    if read_mirror(root):
        if files.names_in(root) != [RECORD]:
            names = (root.with_name(f"{root.name}.left-{number}") for number in itertools.count(1))
            root = root.rename(next(itertools.filterfalse(os.path.lexists, names)))
        (root / RECORD).unlink()
    elif any(_programs_own(files.names_in(root))) and not in_the_way(root):
        with suppress(OSError):  # A disk that is being cleaned may be full.
            files.append(root / _WAS_A_RUN, b"")
    with suppress(OSError):  # Only if it is empty.
        root.rmdir()
    return root if root.exists() else None


def _programs_own(names: Iterable[str]) -> Iterator[str]:
    return (x for x in names if x not in (*_FOLDERS, "trackers", "journal", _WAS_A_RUN))


def _trackers_of(snapshot: Snapshot) -> list[Path]:
    """The root's comes first, and holds the others."""
    return [snapshot.folder.of(name).trackers for name in snapshot.tree]


def _removed_journal(root: Path) -> Path:
    return root.with_name(f".{root.name}{_REMOVED}")


def _named_in(home: Path, patterns: dict[str, str]) -> Iterator[Path]:
    for folder, pattern in patterns.items():
        found = home.glob(f"{folder}/*")
        yield from (x for x in found if re.fullmatch(pattern, x.name) or files.is_draft(x.name))


def _is_inside(path: Path, root: Path) -> bool:
    """A folder may have been moved and linked to, and a mirror's journal may name any part."""
    return path.parent.resolve().is_relative_to(root.resolve())


def _below(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        is_folder = path.is_dir() and not path.is_symlink()
        names = files.names_below(path) if is_folder else [""]
        yield from (path / name for name in names if not name.endswith("/"))
