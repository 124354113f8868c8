"""Bringing a mirror up to date, in one round trip."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.records import ROOT
from runward._protocol import remote as p
from runward._remote.connection import connection_to
from runward._remote.pieces import held_of, inside, unpack
from runward._remote.sites import name_there, site_at
from runward._store import files
from runward._store.checkpoints import deleted
from runward._store.code.frozen.copies import USES
from runward._store.folder import Folder
from runward._store.mirror import RECORD, Mirror, Site, read_mirror
from runward._store.removal import OF_RESULTS

_MIRRORED = re.compile(
    rf"journal/\d{{6}}\.jsonl|results/({OF_RESULTS})|provenance/[0-9a-f]+\.json"
    rf"|code/{re.escape(USES)}|([^/]+/)?(error\.txt|metrics/rank-\d+\.jsonl|logs/[^/]+)"
)
CURSORS = ("settled.json", "settled-whole.json")
"""Where updates note the ended runs that they have in full: without the logs, and with them."""


def mirrored_files(folder: Folder, *, is_whole: bool) -> Iterator[Path]:
    """Those of one run of a journal, on either host. Some may not exist."""
    yield from (folder.errors, folder.metrics(0))
    if folder.run == ROOT:
        yield from (folder.code / USES, *folder.provenance.glob("*.json"))
    parents = [folder.metrics(0).parent, folder.logs, *[folder.results] * (folder.run == ROOT)]
    for parent in parents if is_whole else ():
        names = sorted(files.without_drafts(files.names_in(parent)))  # A map's log comes first.
        yield from (parent / name for name in names if parent / name != folder.metrics(0))


def is_mirrored(name: str) -> bool:
    return name == deleted.NAME or bool(_MIRRORED.fullmatch(name))


def refresh(
    folder: Folder, site: Site | None = None, *, is_whole: bool = False, is_new: bool = False
) -> None:
    """With `is_whole`, the logs and every rank's metrics come too. A new mirror needs a `site`.

    Only a run that `is_new`, having just been launched, takes the mirror of one on another host.
    """
    site = site or site_at(folder)
    if folder.root.exists() and files.names_in(folder.root) and not read_mirror(folder.root):
        raise UsageError(f"{folder.root} is in the way of the mirror of {folder.root.name}")
    connection = connection_to(site)
    try:
        connection.patiently(lambda: _Update(folder.of(ROOT), site, is_whole, is_new).run())
    except RunNotFoundError:
        raise RunNotFoundError(
            f"there is no run {name_there(site, folder.of(ROOT))!r} on {site.name}: "
            f"see runward ls --on {site.name}"
        ) from None


def _clear(root: Path) -> None:
    """Forget the run that had the name before. What a person has saved in its mirror stays."""
    files.remove_tree(Folder(root).journal)
    for name in files.names_below(root):
        if is_mirrored(name) or name in CURSORS:
            (root / name).unlink(missing_ok=True)
            with suppress(OSError):  # It stops at the first that isn't empty, as the root never is.
                os.removedirs((root / name).parent)


class _Update:
    """The journal is written last, so whatever it tells of is already there."""

    def __init__(self, folder: Folder, site: Site, is_whole: bool, is_new: bool) -> None:
        self._folder, self._site, self._is_whole, self._is_new = folder, site, is_whole, is_new
        self._cursor = folder.root / CURSORS[is_whole]
        self._settled: dict[str, float] = {}

    def run(self) -> None:
        root = self._folder.root
        with ExitStack() as stack:
            lock = os.open(files.make_folder(root), os.O_RDONLY)
            stack.callback(os.close, lock)
            stack.callback(self._remove_if_empty)
            with suppress(OSError):  # Where there are no locks, two updates write the same bytes.
                fcntl.flock(lock, fcntl.LOCK_EX)
            self._mirror = read_mirror(root)
            with suppress(OSError, msgspec.DecodeError):
                self._settled = msgspec.json.decode(self._cursor.read_bytes())
            identity = self._mirror.identity if self._mirror else ""
            name = name_there(self._site, self._folder)
            look = p.Look(name, identity, self._held(), self._settled, self._is_whole)
            looked = connection_to(self._site).ask(look, p.Looked, self._take)
            if looked.settled:
                files.replace(self._cursor, msgspec.json.encode(self._settled | looked.settled))
            self._record(seen_at=time.time(), held=looked.held, successor=looked.successor)

    def _held(self) -> p.Held:
        root = self._folder.root
        runs = {ROOT, *(name for name in files.names_in(root) if (root / name).is_dir())}
        paths = [self._folder.journal / name for name in files.names_in(self._folder.journal)]
        paths.append(root / deleted.NAME)
        for run in runs - {name for name, updated_at in self._settled.items() if updated_at}:
            paths += mirrored_files(self._folder.of(run), is_whole=self._is_whole)
        found = {str(path.relative_to(root)): path for path in paths if path.is_file()}
        return {name: held_of(found[name], only_tail=True) for name in found if is_mirrored(name)}

    def _take(self, item: p.Found | p.Piece) -> None:
        root = self._folder.root
        if isinstance(item, p.Found):
            if self._mirror is None or self._mirror.identity != item.identity:
                self._check_place()
                _clear(root)
                self._mirror, self._settled = Mirror(self._site, item.path, item.identity), {}
                self._record()
            self._mirror = msgspec.structs.replace(self._mirror, site=self._site, path=item.path)
            if item.is_private:
                files.make_private(root)
            return
        path, data = inside(root, item.name), unpack(item.packed)
        if not (self._mirror and is_mirrored(item.name)):
            raise RunwardError(f"{self._site.host} has sent {item.name!r:.200}, which is refused")
        if item.offset == 0:
            files.make_folder(path.parent)
            files.replace(path, data)
        else:
            with path.open("r+b") as file:
                file.seek(item.offset)
                file.write(data)

    def _check_place(self) -> None:
        """Two projects' runward.toml may give one name to two hosts."""
        was = self._mirror.site if self._mirror and not self._is_new else self._site
        if was.host and (was.host, was.workdir) != (self._site.host, self._site.workdir):
            raise UsageError(
                f"{self._folder.name} was launched when {was.name} meant {was.host}, with the "
                f"workdir {was.workdir}, and that name is another run's on {self._site.host}. "
                f"To see that one, delete the mirror {self._folder.root}"
            )

    def _record(self, **changes: object) -> None:
        assert self._mirror is not None
        self._mirror = msgspec.structs.replace(self._mirror, **changes)
        files.replace(self._folder.root / RECORD, msgspec.json.encode(self._mirror))

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self._folder.root.rmdir()
