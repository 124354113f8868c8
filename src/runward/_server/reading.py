"""Sending what a mirror lacks, and the files that a person has asked for."""

import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

from runward._batch.successor import with_successor
from runward._model.errors import RunNotFoundError, RunwardError
from runward._present.catalog import Catalog, Listing
from runward._protocol import remote as p
from runward._remote.mirroring import is_mirrored, mirrored_files
from runward._remote.pieces import pieces_of
from runward._store import caches, files
from runward._store.checkpoints import deleted
from runward._store.checkpoints.pins import pinned
from runward._store.folder import Folder, check_name, is_run, storage
from runward._store.journal.segments import first_holder, segment_path
from runward._store.snapshot import Snapshot

_last: dict[Path, Snapshot] = {}


def folder_of(name: str) -> Folder:
    root, _, run = name.partition("/")
    folder = Folder(storage() / check_name("a run's name", root))
    if not is_run(folder.path):
        raise RunNotFoundError(f"there is no run {name!r} in {storage()}")
    return folder.of(run) if run else folder


def listings() -> list[Listing]:
    return Catalog(storage()).listings()


def look(request: p.Look) -> Generator[p.Found | p.Piece, None, p.Looked]:
    """The journal is sent last, as far as it was read at first, so it runs ahead of nothing."""
    folder = folder_of(request.name)
    identity, earlier = first_holder(folder.journal).token, _last.get(folder.root)
    is_same = identity == request.identity
    snapshot = earlier.refreshed() if earlier and is_same else Snapshot.read(folder)
    snapshot = _last[folder.root] = with_successor(snapshot)
    held, settled = (request.held, request.settled) if is_same else ({}, {})
    yield p.Found(str(folder.root), identity, not folder.root.stat().st_mode & 0o077)
    newly_settled: dict[str, float] = {}
    for name, run in snapshot.tree.items():
        if settled.get(name) != run.updated_at:
            for path in mirrored_files(folder.of(name), is_whole=request.is_whole):
                yield from _appended(folder, path, held)
            newly_settled |= {name: run.updated_at} if run.is_terminal else {}
        if settled.get(name) and not run.is_terminal:
            newly_settled[name] = 0.0
    yield from _appended(folder, folder.root / deleted.NAME, held)
    last = snapshot.journal.segments
    for number in range(1, last + 1):
        end = snapshot.journal.end if number == last else None
        yield from _appended(folder, segment_path(folder.journal, number), held, end)
    return p.Looked(snapshot.held, snapshot.successor, newly_settled)


def _appended(
    folder: Folder, path: Path, held: p.Held, end: int | None = None
) -> Iterator[p.Piece]:
    name = str(path.relative_to(folder.root))
    caches.revalidate(path)
    with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        if is_mirrored(name):
            yield from pieces_of(file, name, held.get(name), only_tail=True, end=end)


def fetch(request: p.Fetch) -> Generator[p.Piece, None, dict[str, int]]:
    """A link is sent as the file that it leads to."""
    root, modes = Path(request.path), {}
    if not caches.exists(root):
        raise FileNotFoundError(f"there is no {root} on the cluster")
    with pinned(root):
        for name in [""] if root.is_file() else files.without_drafts(files.names_below(root)):
            if name.endswith("/"):
                modes[name] = 0
                continue
            if not (root / name).is_file():
                raise RunwardError(f"{root / name} is no plain file, so it can't be fetched")
            with open(root / name, "rb") as file:
                modes[name] = os.fstat(file.fileno()).st_mode
                yield from pieces_of(file, name, request.held.get(name), only_tail=False)
    return modes
