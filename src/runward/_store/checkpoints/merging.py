"""Joining the ranks' staged folders into one checkpoint. No file is copied."""

import filecmp
import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runward._core import shards
from runward._core.group.messages import Shard
from runward._store import files
from runward._store.checkpoints import ranks

_SAMPLE_BYTES = 16 * 1024
_OWN_FOLDER = re.compile(r"(.*/staging/\d+-\d+-own-)\d+")


class Plan(NamedTuple):
    layout: shards.Layout
    folders: dict[int, str]
    """By rank, the staged folder that has its files."""

    @property
    def names(self) -> list[str]:
        """All that the checkpoint will hold."""
        stored, own = self.layout
        return [*stored, *shards.twins(own), *([ranks.INDEX] if own else [])]


def plan(staged: Sequence[Shard]) -> Plan:
    """It changes nothing, and takes as long as reading the files that several ranks saved."""
    if staged[0].external:
        return Plan(shards.Layout({}, {}), {})
    folders = {rank: shard.path for rank, shard in shards.carriers(staged).items()}
    folders |= _unreported(folders)
    names = {path: files.names_below(path) for path in dict.fromkeys(folders.values())}
    copies = Counter(name for found in names.values() for name in found)
    seen: dict[tuple[str, bytes], list[str]] = {}
    versions = {
        path: {name: _version(path, name, seen) if copies[name] > 1 else "" for name in found}
        for path, found in names.items()
    }
    return Plan(shards.arrange({rank: versions[path] for rank, path in folders.items()}), folders)


def _unreported(folders: dict[int, str]) -> dict[int, str]:
    """If one rank reports its `get_staging_dir()`, those of ranks that report none belong to it."""
    stems = {found[1] for path in folders.values() if (found := _OWN_FOLDER.fullmatch(path))}
    paths = (path for stem in stems for path in glob.glob(f"{glob.escape(stem)}*"))
    others = {int(p.rpartition("-")[2]): p for p in paths if p not in folders.values()}
    others = {rank: path for rank, path in others.items() if rank not in folders}
    for path in others.values():
        files.seal_tree(Path(path), restrict=True)
    return others


def join(planned: Plan, target: Path, workers: int) -> None:
    """The first folder becomes `target`, and the files that it lacks are moved in."""
    (stored, own), first = planned.layout, planned.folders[min(planned.folders)]
    os.rename(first, target)
    moves = {place: at for place, at in stored.items() if planned.folders[at[0]] != first}
    twins, indexes = shards.twins(own), [ranks.INDEX] if own else []
    inner = {folder for name in (*moves, *twins, *indexes) for folder in shards.folders_of(name)}
    for folder in inner:
        files.make_folder(target / folder)
    for place, (rank, name) in moves.items():
        if not name.endswith("/"):
            # With thousands of shards, making `Path`s would cost as much as the system calls.
            os.rename(f"{planned.folders[rank]}/{name}", f"{target}/{place}")
    if own:
        ranks.link(target, target, twins)
        files.write_new(target / ranks.INDEX, [ranks.Index(workers, own).encode()])
    for folder in (*inner, "") if moves else ():
        files.sync(target / folder)
    files.sync(target.parent)


def discard(staged: Sequence[Shard], planned: Plan) -> None:
    """Remove what `join` left: stale and identical copies."""
    for path in {*(shard.path for shard in staged), *planned.folders.values()}:
        try:
            os.rmdir(path)  # It is most often empty, and `remove_tree` takes many calls.
        except FileNotFoundError:
            continue
        except OSError:
            files.remove_tree(Path(path))


def _version(folder: str, name: str, seen: dict[tuple[str, bytes], list[str]]) -> str:
    """The path of the first file seen with this name and these bytes."""
    path = f"{folder}/{name}"
    if name.endswith("/"):
        return ""
    if os.path.islink(path):
        return f"link to {os.readlink(path)}"
    alike = seen.setdefault((name, _sample(path)), [])
    for other in alike:
        if filecmp.cmp(other, path, shallow=False):
            return other
    alike.append(path)
    return path


def _sample(path: str) -> bytes:
    """Tells most different files apart, so that many ranks' needn't be compared in pairs."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = (0, size // 2, max(0, size - _SAMPLE_BYTES))
        parts = (os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
        return hashlib.sha256(b"".join(parts)).digest()
