"""A run's own copy of its project. Its jobs work in it, so it may hold files that are theirs."""

import fcntl
import filecmp
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from runward._protocol import remote as p
from runward._remote.pieces import inside
from runward._server.received import Received
from runward._store import files
from runward._store.code.frozen.kinds import SOURCE_SUFFIXES, says_config
from runward._store.removal import bytes_freed_by

Manifest = dict[str, tuple[p.Sent, tuple[int, int] | None]]
"""Each file that was sent, with the size and the time that it then had here."""

_SENT, _RUN = "sent.json", "run.txt"


@contextmanager
def locked(projects: Path) -> Iterator[None]:
    """One launch or clean-up at a time changes the copies and their runs."""
    with open(files.make_folder(projects) / ".lock", "ab") as lock:
        with suppress(OSError):  # A cluster's filesystem may have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def note_run(copy: Path, run: Path) -> None:
    """Once the run exists. Without the note, only deleting that run removes the copy."""
    with suppress(OSError):
        files.replace(copy / _RUN, os.fsencode(run))


def run_of(copy: Path) -> Path | None:
    """Where the run was for which the copy was made."""
    with suppress(OSError):
        return Path(os.fsdecode((copy / _RUN).read_bytes()))
    return None


def is_copy(path: Path) -> bool:
    return (path / _SENT).exists() or (path / _RUN).exists()


class ProjectCopy:
    """Only a file that was sent, and is still as it was then, is ever replaced or removed."""

    def __init__(self, path: Path, received: Received, scratch: Path) -> None:
        self._path, self._record, self._received = path, path / _SENT, received
        self._spare = (scratch / f"spare-{number}" for number in itertools.count())
        self._undo, self._notes = ExitStack(), list[str]()

    @contextmanager
    def updated(self, wanted: Mapping[str, p.Sent], folders: Iterable[str]) -> Iterator[list[str]]:
        """Gives a warning for each file that a job had changed. An error undoes the update."""
        with self._undo:
            if not self._path.exists():
                self._path.mkdir(0o700)
                self._undo.callback(files.remove_tree, self._path)
            before = _manifest_of(self._path)
            for name in before.keys() - wanted.keys():
                self._remove(name, is_ours=before[name][1] == self._stamp(name))
            after = {name: self._write(name, x, before.get(name)) for name, x in wanted.items()}
            for name in folders:
                files.make_folder(inside(self._path, name))
            files.replace(self._record, msgspec.json.encode(after))
            self._undo.callback(files.replace, self._record, msgspec.json.encode(before))
            yield self._notes
            self._undo.pop_all()

    def _write(
        self, name: str, sent: p.Sent, known: tuple[p.Sent, tuple[int, int] | None] | None
    ) -> tuple[p.Sent, tuple[int, int] | None]:
        """A file that the run has written is recorded with no stamp, and so stays its own."""
        path, stamp = inside(self._path, name), self._stamp(name)
        is_ours = known is not None and known[1] == stamp
        if stamp and known and known[0] == sent and (is_ours or not _is_code(name)):
            return known
        self._received.put(sent, new := next(self._spare))
        if stamp and not is_ours and path.is_file() and filecmp.cmp(path, new, shallow=False):
            return sent, None
        if stamp:
            self._take_away(name, is_ours=is_ours)
        self._move(new, path)
        return sent, self._stamp(name)

    def _remove(self, name: str, *, is_ours: bool) -> None:
        if self._stamp(name) and (is_ours or name.endswith(SOURCE_SUFFIXES)):
            self._take_away(name, is_ours=is_ours)
            self._prune(inside(self._path, name).parent)

    def _take_away(self, name: str, *, is_ours: bool) -> None:
        path = inside(self._path, name)
        kept = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
        place = next(self._spare if is_ours else itertools.filterfalse(os.path.lexists, kept))
        self._move(path, place)
        if not is_ours:
            shown = name.partition("/")[2]
            self._notes.append(f"{shown} had changed on the cluster. It is kept as {place}")

    def _move(self, source: Path, target: Path) -> None:
        def move(source: Path, target: Path) -> None:
            source.rename(files.make_folder(target.parent) / target.name)

        move(source, target)
        self._undo.callback(move, target, source)

    def _stamp(self, name: str) -> tuple[int, int] | None:
        return _stamp_of(f"{self._path}/{name}")

    def _prune(self, folder: Path) -> None:
        """An empty folder would still be imported, or pass for a dataset with nothing in it."""
        with suppress(OSError):
            while folder != self._path:
                if files.names_in(folder) == ["__pycache__"]:
                    files.remove_tree(folder / "__pycache__")
                folder.rmdir()
                folder = folder.parent


class SentFiles:
    """The files in a copy that are still as they were sent. The rest are its jobs'."""

    def __init__(self, copy: Path) -> None:
        self._copy, real = copy, copy.resolve()
        sent = {inside(copy, name): stamp for name, (_, stamp) in _manifest_of(copy).items()}
        folders = {x for path in sent for x in path.parents if copy in x.parents}
        # A folder may have been moved elsewhere, and linked to.
        self._folders = {x for x in folders if x.resolve() == real / x.relative_to(copy)}
        same = (path for path, stamp in sent.items() if stamp and stamp == _stamp_of(path))
        self._paths = [path for path in same if path.parent in self._folders]

    @property
    def freed_bytes(self) -> int:
        return bytes_freed_by(self._paths)

    def delete(self) -> str | None:
        """The records go last, so that a later clean-up finds what a kill has left."""
        for path in self._paths:
            path.unlink(missing_ok=True)
        for folder in sorted(self._folders, reverse=True):
            if not (cache := folder / "__pycache__").is_symlink():
                for path in cache.glob("*.pyc"):
                    path.unlink(missing_ok=True)
            _remove_if_empty([cache, folder])
        if all(x.endswith("/") or x in (_SENT, _RUN) for x in files.names_below(self._copy)):
            _remove_if_empty(folder for folder, _, _ in os.walk(self._copy, topdown=False))
        for name in (_SENT, _RUN):
            (self._copy / name).unlink(missing_ok=True)
        _remove_if_empty([self._copy])
        return str(self._copy) if self._copy.exists() else None


def _remove_if_empty(folders: Iterable[Path | str]) -> None:
    for folder in folders:
        with suppress(OSError):
            os.rmdir(folder)


def _manifest_of(copy: Path) -> Manifest:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((copy / _SENT).read_bytes(), type=Manifest)
    return {}


def _stamp_of(path: Path | str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _is_code(name: str) -> bool:
    return name.endswith((*SOURCE_SUFFIXES, ".sh")) or says_config(name.partition("/")[2])
