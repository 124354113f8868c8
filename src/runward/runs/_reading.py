"""Finding a run and reading it, whether it is here or on another host."""

import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from runward._batch.successor import with_successor
from runward._model.errors import RunNotFoundError, UsageError
from runward._store import files
from runward._store.finding import find_run
from runward._store.folder import Folder, StrPath, check_name, is_run, storage
from runward._store.snapshot import Snapshot

MAX_READ_GAP_S = 2.0


def locate(text: StrPath, storage_path: StrPath | None = None, *, is_whole: bool = False) -> Folder:
    """A run on another host has its mirror brought up to date, unless that host is out of reach."""
    try:
        folder = find_run(text, storage_path)
    except RunNotFoundError:
        root, _, trial = os.fspath(text).partition("/")
        if (mirror := _mirror_named(root, storage_path, is_whole)) is None:
            raise
        return find_run(mirror.root / trial)
    if folder.mirror:
        _refresh_if_possible(folder, is_whole)
    return folder


def matching(
    names: Sequence[str], storage_path: StrPath | None = None, *, is_whole: bool = False
) -> Iterator[Folder]:
    """The runs that these names and patterns stand for, or all."""
    from runward._present.catalog import Catalog

    catalog = Catalog(storage(storage_path))

    def found_by(pattern: str) -> list[Folder]:
        listed = (x.name for x in catalog.listings() if x.is_readable)
        paths = (catalog.folder(name).root for name in listed if fnmatchcase(name, pattern))
        return [locate(path, is_whole=is_whole) for path in paths]

    for name in names:
        try:
            yield locate(name, storage_path, is_whole=is_whole)
        except RunNotFoundError:
            if not (found := found_by(name)):
                raise
            yield from found
    yield from () if names else found_by("*")


def mirrors_of(name: str, storage_path: StrPath | None = None) -> list[Folder]:
    """Those of the runs that have this name on their own hosts."""
    home = storage(storage_path)
    found = (Folder(home / each) for each in files.names_in(home) if each.endswith(f":{name}"))
    return [x for x in found if x.mirror and x.name == f"{x.mirror.site.name}:{name}"]


def _mirror_named(name: str, storage_path: StrPath | None, is_whole: bool) -> Folder | None:
    home, (cluster, colon, bare) = storage(storage_path), name.partition(":")
    known = (
        [Folder(home / name)] if colon and Folder(home / name).mirror else mirrors_of(name, home)
    )
    if known[1:]:
        raise UsageError(f"{name!r} could be {' or '.join(each.name for each in known)}: say which")
    if known:
        _refresh_if_possible(known[0], is_whole)
        return known[0]
    if not colon:
        return None
    from runward._remote import mirroring, sites

    if (site := sites.named_sites().get(cluster)) is None:
        return None
    folder = sites.mirror_of(site, check_name("a run's name", bare), home)
    mirroring.refresh(folder, site, is_whole=is_whole)
    return folder


def _refresh_if_possible(folder: Folder, is_whole: bool) -> None:
    from runward._remote import mirroring
    from runward._remote.connection import UnreachableError

    try:
        mirroring.refresh(folder, is_whole=is_whole)
    except UnreachableError as error:
        if not (is_run(folder.root) and (seen := folder.mirror_now)):
            raise
        at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seen.seen_at))
        say(f"{error}. This is how the run stood at {at}")


def say(text: str) -> None:
    print(f"runward: {text}", file=sys.stderr, flush=True)


def read(folder: Folder) -> Snapshot:
    """The run as this machine has it."""
    return with_successor(Snapshot.read(folder))


def read_afresh(folder: Folder) -> Snapshot:
    """The same, but a run on another host is asked for. Only one that had ended can do without."""
    if folder.mirror:
        from runward._remote import mirroring
        from runward._remote.connection import UnreachableError

        try:
            mirroring.refresh(folder)
        except UnreachableError:
            if not Snapshot.read(folder).tree.root.is_terminal:
                raise
    return read(folder)


def watch(
    folder: Folder, timeout_s: float = math.inf, *, is_whole: bool = False
) -> Iterator[Snapshot]:
    """The run, again and again. A large one is read less often."""
    if folder.mirror:
        from runward._remote.watching import updates

        for _ in updates(folder, say, is_whole=is_whole, timeout_s=timeout_s):
            yield read(folder)
        return
    started, snapshot = time.monotonic(), Snapshot.read(folder)
    until = started + timeout_s
    while True:
        yield (snapshot := with_successor(snapshot))
        now = time.monotonic()
        if now >= until:
            return
        time.sleep(min(max(0.03, 3 * (now - started)), MAX_READ_GAP_S, until - now))
        started, snapshot = time.monotonic(), snapshot.refreshed()
