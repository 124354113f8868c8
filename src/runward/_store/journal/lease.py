"""The right to write a run's journal, which one controller has at a time.

It is won by creating the next segment, which only one contender can do. A segment is born with its
opening records, so a terminal run is never held, and a held one never terminal.

The holder's heartbeat file is also its fence, and that of the agents that end with it. A stalled
heartbeat only decides when to take a run over. Removing the file is what makes that safe.
"""

import os
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from runward import __version__
from runward._model.errors import LeaseLostError, RunBusyError
from runward._model.records import Entry
from runward._store import caches, fence, files, requests
from runward._store.folder import Folder
from runward._store.holder import Holder
from runward._store.journal.segments import (
    FORMAT,
    Header,
    Journal,
    Summary,
    has_grown,
    last_holder,
    read_journal,
    segment_path,
    summary_path,
)

BEAT_S = 2.0
STALE_S = 15.0
"""A holder on another host is taken for dead when its heartbeat has stood still this long."""

SUMMARY_EVERY_BYTES = 256 * 1024
_ENCODER = msgspec.json.Encoder()


def is_held(folder: Folder, journal: Journal) -> bool:
    """A reader's view. For another host it has to trust that the clocks roughly agree."""
    if folder.mirror:
        return bool((seen := folder.mirror_now) and seen.held)
    holder, beat = journal.holder, _last_beat(folder, journal, caches.revalidate)
    if holder is None or beat is None:
        return False
    return holder.is_local or time.time() - beat < 2 * STALE_S


def last_sign(folder: Folder) -> tuple[str, float] | None:
    """The holder's token and heartbeat, with little read. None if it is known to be gone."""
    holder = last_holder(folder.journal)
    if holder and not holder.is_dead:
        with suppress(FileNotFoundError):
            caches.fetch_attributes(path := _beat_path(folder, holder))
            return holder.token, path.stat().st_mtime
    return None


def read_when_vacant(folder: Folder) -> Journal:
    """The journal, as a holder that is gone has left it. Raises `RunBusyError` for a live one."""
    while True:
        journal = read_journal(folder.journal)
        files.finish_publishing(following := segment_path(folder.journal, journal.segments + 1))
        if caches.exists(following):
            continue
        if journal.holder is None:
            return journal
        _await_vacancy(folder, journal)
        if not journal.tree.root.is_terminal:
            fence.remove(_beat_path(folder, journal.holder))
        caches.fetch_attributes(segment_path(folder.journal, journal.segments))
        if not has_grown(folder.journal, journal):
            return journal


class Lease:
    """A controller's hold on a run: it appends to the journal, and keeps a heartbeat."""

    def __init__(
        self,
        folder: Folder,
        journal: Journal,
        opening: Sequence[Entry],
        token: str | None = None,
        *,
        yields: bool = False,
    ) -> None:
        """Take the run over from what `read_when_vacant` gave, or raise `RunBusyError`."""
        self.folder, self.holder = folder, Holder.here(token, yields=yields)
        self.tree = journal.tree
        self.segment = journal.segments + 1
        self.fence = _beat_path(folder, self.holder)
        self._length, self._checksum = journal.length, journal.checksum
        self._next_summary = SUMMARY_EVERY_BYTES
        self._flushed = True
        self.standing_aborts = requests.standing_aborts(
            folder.requests, journal.segments, journal.tree
        )
        """The runs whose abort the last controller left undone, and somebody still waits for."""
        try:
            self._fd = self._create_segment(journal, opening)
        except BaseException:  # This process may live on, and must not seem to hold the run.
            with suppress(OSError):
                self.fence.unlink()
            raise
        for entry in opening:
            self.tree.apply(entry)
        self._released = threading.Event()
        threading.Thread(target=self._keep_beating, name="runward-heartbeat", daemon=True).start()

    def check(self) -> None:
        if not fence.stands(self.fence):
            raise LeaseLostError(f"another controller has taken over {self.folder.name}")

    def append(self, entries: Sequence[Entry]) -> None:
        """Write entries that `tree` already reflects. After an error, nothing more may be."""
        if not entries:
            return
        data = _ENCODER.encode_lines(entries)
        files.write_all(self._fd, data)
        self._count(data)
        self._flushed = False
        if not self.tree.root.is_terminal:
            self.check()  # A successor that has read the journal doesn't know of these.
            if self._length >= self._next_summary:
                self._summarise()

    def flush(self) -> None:
        """Make what was appended outlast a power cut. It already outlasts a kill."""
        if not self._flushed:
            os.fsync(self._fd)
            self._flushed = True
            if not self.tree.root.is_terminal:
                self.check()  # On NFS, only now could a successor have seen them.

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):
            self.fence.unlink()
        os.close(self._fd)

    def _create_segment(self, journal: Journal, opening: Sequence[Entry]) -> int:
        directory = files.make_folder(self.folder.journal, durably=True)
        path = segment_path(directory, self.segment)
        data = _ENCODER.encode_lines([Header(FORMAT, self.holder, journal.end), *opening])
        if journal.segments:
            files.sync(segment_path(directory, journal.segments))
        # Of those that held the run, or died trying to. Listed now, so that none is a successor's.
        debris = [*directory.glob("*.heartbeat"), *directory.glob("*.draft")]
        draft = files.draft_of(path)
        files.write_new(draft, [data])
        try:
            files.write_new(self.fence, [], durably=False)
            files.publish(draft, path)
        except (FileExistsError, FileNotFoundError):  # The winner may have removed our draft.
            if not caches.exists(path):
                raise
            raise RunBusyError(f"another controller has just taken {self.folder.name}") from None
        finally:
            draft.unlink(missing_ok=True)
        files.sync(directory)
        for left in debris:
            files.remove(left)
        self._count(data)
        return files.open_to_append(path)

    def _count(self, data: bytes) -> None:
        self._length += len(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def _summarise(self) -> None:
        data = _ENCODER.encode(Summary(__version__, self._length, self._checksum, dict(self.tree)))
        # The larger the summary, the rarer, so that the cost for each record stays constant.
        self._next_summary = self._length + max(SUMMARY_EVERY_BYTES, len(data) // 4)
        with suppress(OSError):
            files.replace(summary_path(self.folder.journal), data)

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(OSError):
                os.utime(self.fence)


def _beat_path(folder: Folder, holder: Holder) -> Path:
    return folder.journal / f"{holder.token}.heartbeat"


def _last_beat(
    folder: Folder, journal: Journal, refresh: Callable[[Path], None] = caches.fetch_attributes
) -> float | None:
    """None if the holder is known to be gone."""
    holder = journal.holder
    if holder is None or journal.tree.root.is_terminal or holder.is_dead:
        return None
    try:
        refresh(path := _beat_path(folder, holder))
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None


def _await_vacancy(folder: Folder, journal: Journal) -> None:
    """Clocks differ between hosts, so a heartbeat is watched, not compared with the time."""
    first = beat = _last_beat(folder, journal)
    holder, watched_s = journal.holder, 0.0
    while holder is not None and beat is not None:
        if holder.is_local or beat != first:
            raise RunBusyError(
                f"{folder.name} is already running, under process {holder.pid} on "
                f"{holder.host.partition('/')[0]}. Choose another name, or stop it with: "
                f"runward abort {folder.handle}"
            )
        if watched_s >= STALE_S:
            return
        time.sleep(BEAT_S / 4)
        watched_s += BEAT_S / 4  # Not by the clock: both may have been suspended.
        beat = _last_beat(folder, journal)
