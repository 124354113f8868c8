"""The files through which a controller and the agents in a batch job talk.

Compute nodes need no network path to the controller, and either side may be away for hours. Each
file has one writer, and is opened anew for every read and write, which is when NFS shows changes.
A new controller starts the next file of a series, and so does each life of a job (each time that
the scheduler starts it). From then on the file before is no longer read. A life also has a fence,
which the next life removes.
"""

import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from runward._core.pool.placement import Node
from runward._model.data import Data
from runward._model.errors import JournalError
from runward._model.spec import Resources
from runward._protocol.controller import Address, FromAgent, ToAgent
from runward._store import caches, fence, files
from runward._store.follower import FileFollower

FORMAT = 2
MAX_READ_BYTES = 64 * 1024 * 1024
MAX_FAILING_S = 120.0
"""After this long, a write that keeps failing raises its error."""

T = TypeVar("T")


class AllocationConfig(Data, frozen=True):
    """What a batch allocation's agents need to know, which the controller leaves in the mailbox."""

    format: int
    root: str
    scheduler: str
    need: Resources
    nodes: int
    node: Node | None
    """What was asked for on each node. It is None in an allocation that the user made."""
    is_private: bool
    """True if the allocation serves one group only, so that its job may requeue itself."""
    warning_s: float
    """How long before the job's time limit the agents are warned."""
    warn_after_s: float | None = None
    """Where the scheduler gives no warning of the time limit, the lead warns itself this late."""
    warning_signal: str = "SIGUSR1"
    interface: str | None = None
    cluster_size: int = 0
    """How many of the queue's nodes could serve, if that is known."""
    fence: str = ""
    """In the user's own allocation, the agents end with the controller that has this fence."""

    @property
    def is_elastic(self) -> bool:
        return bool(self.need.fewest)


class Invitation(Data, frozen=True):
    """How the other nodes' agents can connect to the lead agent."""

    lead: Address
    secret: bytes
    fence: str


class MessageWriter(Generic[T]):
    """The one writer of a file of messages. What the storage refuses is kept, and tried again."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset, self._unwritten = path, 0, bytearray()
        self._failing_since = math.inf

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def send(self, messages: Sequence[T]) -> None:
        self._unwritten += msgspec.json.Encoder().encode_lines(messages)
        self.flush()

    def flush(self) -> None:
        """Each try writes at the same offset, so it mends a line that the last one left torn."""
        try:
            fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, files.FILE_MODE)
            with open(fd, "wb") as file:
                file.seek(self._offset)
                file.write(self._unwritten)
        except OSError:
            self._failing_since = min(self._failing_since, time.monotonic())
            if time.monotonic() - self._failing_since > MAX_FAILING_S:
                raise
        else:
            self._offset += len(self._unwritten)
            self._unwritten, self._failing_since = bytearray(), math.inf


class MessageSeries(Generic[T]):
    """Messages in numbered files of JSON lines. Each new writer starts the next file."""

    def __init__(self, folder: Path, stem: str, kind: type[T], *, is_lossy: bool = False) -> None:
        """A series that `is_lossy` passes over damaged lines."""
        self._folder, self._stem, self._is_lossy = folder, stem, is_lossy
        self._decode = msgspec.json.Decoder(kind).decode
        self._number, self._file = 0, FileFollower(self.path(0))
        self._lines: list[bytes] = []
        """Lines that have been read and not yet returned, because a later file's read failed."""

    def path(self, number: int) -> Path:
        return self._folder / f"{self._stem}-{number}.jsonl"

    @property
    def numbers(self) -> list[int]:
        pattern = re.compile(rf"{self._stem}-(\d+)\.jsonl")
        found = map(pattern.fullmatch, files.names_in(self._folder))
        return sorted(int(match[1]) for match in found if match)

    @property
    def changed_at(self) -> float:
        """The time stamp of the newest file at the last read, by the file server's clock."""
        return self._file.modified_at

    def writer(self, number: int) -> MessageWriter[T]:
        return MessageWriter(self.path(number))

    def read(self) -> list[T]:
        """Return the messages that have come since the last call."""
        for number in self.numbers:
            if number > self._number:
                self._number, self._file = number, FileFollower(self.path(number))
            if number == self._number:
                self._lines += self._file.read_lines(stop_at_zeros=True)
        lines, self._lines, messages = self._lines, [], []
        for line in lines:
            try:
                messages.append(self._decode(line))
            except (msgspec.DecodeError, ValueError) as error:
                if not self._is_lossy:
                    raise JournalError(f"{self._file.path} is damaged ({error})") from None
        return messages

    def skip(self) -> None:
        """Pass over the messages that have been written so far."""
        if numbers := self.numbers:
            self._number = numbers[-1]
            self._file = FileFollower.near_end(self.path(self._number), MAX_READ_BYTES)
            self._file.read_lines()


class Mailbox:
    """The folder through which a controller and one batch allocation's agents talk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.orders = MessageSeries(folder, "orders", ToAgent)
        """Each controller writes the file with its segment's number, and touches it while alive."""
        self.news = MessageSeries(folder, "news", FromAgent)
        """The lead agent writes a file for each life of the job."""
        self.asides = MessageSeries(folder, "asides", FromAgent, is_lossy=True)
        """Console output and progress go here, since a new controller need not read them."""

    def create(self, config: AllocationConfig) -> None:
        files.remove_tree(self.folder)
        files.make_folder(self.folder, durably=True)
        files.write_new(self.folder / "brief.json", [msgspec.json.encode(config)])
        files.sync(self.folder)

    @property
    def brief(self) -> AllocationConfig:
        caches.revalidate(path := self.folder / "brief.json")
        return msgspec.json.decode(path.read_bytes(), type=AllocationConfig)

    def begin_life(self) -> tuple[int, Path]:
        """End the agents of earlier lives. Returns the new life's number and its fence."""
        own = self.mark("fence", os.urandom(8).hex())
        own.touch(files.FILE_MODE)  # After a change of its own, a host lists a folder afresh.
        number = max(self.news.numbers, default=0) + 1
        self.news.path(number).touch(files.FILE_MODE, exist_ok=False)
        for name in files.names_in(self.folder):
            if name.startswith("fence-") and name != own.name:
                fence.remove(self.folder / name)
        return number, own

    def clear(self) -> None:
        """Remove all but the last news file, which is what ends agents of format 1."""
        for name in set(files.names_in(self.folder)) - {self.news.path(self.news.numbers[-1]).name}:
            (self.folder / name).unlink(missing_ok=True)

    def invite(self, key: str, invitation: Invitation) -> None:
        """Publish an invitation. Only the run's owner can read it, since it holds the secret."""
        draft = files.draft_of(self._invitation_path(key))
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(msgspec.json.encode(invitation))
        draft.rename(self._invitation_path(key))

    def invitation(self, key: str) -> Invitation | None:
        caches.revalidate(path := self._invitation_path(key))
        with suppress(FileNotFoundError):
            return msgspec.json.decode(path.read_bytes(), type=Invitation)
        return None

    def withdraw_invitation(self, key: str) -> None:
        self._invitation_path(key).unlink()

    def _invitation_path(self, key: str) -> Path:
        return self.folder / f"meeting-{key}"

    def mark(self, kind: str, key: str) -> Path:
        """Return the path of a file that the script leaves in the job's life with this key."""
        return self.folder / f"{kind}-{key}"


def poll_gap_s(quiet_s: float) -> float:
    """Return the wait between polls: short for a busy sweep, long for a quiet training run."""
    return min(max(0.01, quiet_s / 10), 0.5)
