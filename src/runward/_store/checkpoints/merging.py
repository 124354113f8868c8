"""Joining the ranks' staged folders into one checkpoint. No file is copied."""

import errno
import filecmp
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runward._core import shards
from runward._core.group.messages import Shard
from runward._store import caches, files
from runward._store.checkpoints import ranks

_SAMPLE_BYTES = 16 * 1024
_OWN_FOLDER = re.compile(r"(.*/staging/\d+-\d+-own-)\d+")


class Merge(NamedTuple):
    """The renames that will join the ranks' staged folders."""

    staged: Sequence[Shard]
    layout: shards.Layout
    folders: dict[int, str]
    """By rank, the staged folder that has its files."""

    @property
    def names(self) -> list[str]:
        """The checkpoint's inventory, in which "/" stands for its folder if that is empty."""
        stored, own = self.layout
        return [*stored, *shards.twins(own), *([ranks.INDEX] if own else [])] or ["/"]

    def perform(self, target: Path, workers: int) -> None:
        """Rename the first folder to `target`, and move in the files that it lacks."""
        (stored, own), first = self.layout, self.folders[min(self.folders)]
        os.rename(first, target)
        moves = {place: at for place, at in stored.items() if self.folders[at[0]] != first}
        twins, indexes = shards.twins(own), [ranks.INDEX] if own else []
        inner = {each for name in (*moves, *twins, *indexes) for each in shards.folders_of(name)}
        for folder in inner:
            files.make_folder(target / folder)
        for place, (rank, name) in moves.items():
            if not name.endswith("/"):
                # With thousands of shards, making `Path`s would cost as much as the system calls.
                os.rename(f"{self.folders[rank]}/{name}", f"{target}/{place}")
        if own:
            ranks.link(target, target, twins)
            for twin in twins:  # It is a copy, where there are no hard links.
                files.seal_file(target / twin)
            files.write_new(target / ranks.INDEX, [ranks.Index(workers, own).encode()])
        for folder in (*inner, "") if moves else ():
            files.sync(target / folder)
        files.sync(target.parent)
        if len(self.folders) > 1:  # What is left are stale and identical copies.
            for path in {*(shard.path for shard in self.staged), *self.folders.values()} - {first}:
                try:
                    os.rmdir(path)  # It is most often empty, and `remove_tree` takes many calls.
                except OSError:
                    files.remove_tree(Path(path))


def plan(staged: Sequence[Shard]) -> Merge | None:
    """Compare the files that several ranks saved. Files outside the run need no merge."""
    if staged[0].external:
        return None
    folders = {rank: shard.path for rank, shard in shards.carriers(staged).items()}
    for path in set(folders.values()):
        if not caches.exists(path):  # It would pass for an empty folder.
            raise FileNotFoundError(errno.ENOENT, "a rank's staged files are gone", path)
    folders |= _unreported(folders)
    names = {path: files.names_below(path) for path in dict.fromkeys(folders.values())}
    copies = Counter(name for found in names.values() for name in found)
    seen: dict[tuple[str, int], list[str]] = {}
    versions = {
        path: {name: _version(path, name, seen) if copies[name] > 1 else "" for name in found}
        for path, found in names.items()
    }
    layout = shards.arrange({rank: versions[path] for rank, path in folders.items()})
    return Merge(staged, layout, folders)


def _unreported(folders: dict[int, str]) -> dict[int, str]:
    """If one rank reports its `get_staging_dir()`, those of ranks that report none belong to it."""
    stems = {found[1] for path in folders.values() if (found := _OWN_FOLDER.fullmatch(path))}
    # `glob` would take a listing that fails for an empty one.
    listed = {f"{at}/{name}" for at in map(os.path.dirname, stems) for name in files.names_in(at)}
    paths = (path for path in listed if path.startswith(tuple(stems)))
    others = {int(p.rpartition("-")[2]): p for p in paths if p not in folders.values()}
    others = {rank: path for rank, path in others.items() if rank not in folders}
    for path in others.values():
        files.seal_tree(Path(path), restrict=True)
    return others


def _version(folder: str, name: str, seen: dict[tuple[str, int], list[str]]) -> str:
    """Return the path of the first file seen with this name and these bytes."""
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


def _sample(path: str) -> int:
    """Hash three parts of a file, so that most files needn't be compared in pairs."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        starts = (0, size // 2, max(0, size - _SAMPLE_BYTES))
        parts = (os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
        return hash(b"".join(parts))
