"""The files through which a controller and the agents in a batch job talk.

Compute nodes need no network path to the controller, and either side may be away for hours. Each
file has one writer, and is opened anew for every read and write, which is when NFS shows changes.
A new controller, or the next life of a requeued job, starts the next file of a series, and from
then on the last one is no longer read.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from runward._core.pool.placement import Node
from runward._model.data import Data
from runward._model.spec import Resources
from runward._protocol.controller import Address, FromAgent, ToAgent
from runward._store import files

FORMAT = 1
MAX_READ_BYTES = 64 * 1024 * 1024

T = TypeVar("T")


class AllocationConfig(Data, frozen=True):
    """What an allocation was made for."""

    format: int
    root: str
    scheduler: str
    need: Resources
    nodes: int
    node: Node | None
    """What was asked for on each. None in an allocation that the user made."""
    is_private: bool
    warning_s: float
    warn_after_s: float | None = None
    """Where the scheduler gives no warning of the time limit, the agent keeps the time."""
    successor: str = ""
    """In the user's own allocation, agents end with their controller."""


class Meeting(Data, frozen=True):
    lead: Address
    secret: bytes


class Series(Generic[T]):
    def __init__(self, folder: Path, stem: str, kind: type[T]) -> None:
        self._folder, self._stem = folder, stem
        self._decode = msgspec.json.Decoder(kind).decode
        self._number = self._offset = 0
        self.changed_at = 0.0
        """The time stamp of the newest file, by the file server's clock."""

    def path(self, number: int) -> Path:
        return self._folder / f"{self._stem}-{number}.jsonl"

    @property
    def numbers(self) -> list[int]:
        pattern = re.compile(rf"{self._stem}-(\d+)\.jsonl")
        found = map(pattern.fullmatch, files.names_in(self._folder))
        return sorted(int(match[1]) for match in found if match)

    def append(self, number: int, messages: Sequence[T]) -> None:
        files.append(self.path(number), msgspec.json.Encoder().encode_lines(messages))

    def read(self) -> list[T]:
        """What has come since the last call. A line that is still being written can wait."""
        messages: list[T] = []
        for number in self.numbers:
            if number > self._number:
                self._number, self._offset = number, 0
            if number == self._number:
                with self.path(number).open("rb") as file:
                    self.changed_at = os.fstat(file.fileno()).st_mtime
                    file.seek(self._offset)
                    for line in file:
                        # NFS may show an appended block as zeros before its data has come.
                        if not line.endswith(b"\n") or b"\0" in line:
                            break
                        messages.append(self._decode(line))
                        self._offset += len(line)
        return messages

    def skip(self) -> None:
        """Read only what comes from the next whole line on."""
        if numbers := self.numbers:
            self._number = numbers[-1]
            with self.path(self._number).open("rb") as file:
                start = file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_READ_BYTES))
                self._offset = start + file.read().rfind(b"\n") + 1


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.orders = Series(folder, "orders", ToAgent)
        """By the controller's segment. It touches its file to show that it is there."""
        self.news = Series(folder, "news", FromAgent)
        """By the job's life."""
        self.asides = Series(folder, "asides", FromAgent)

    def create(self, brief: AllocationConfig) -> None:
        files.remove_tree(self.folder)
        files.make_folder(self.folder, durably=True)
        files.write_new(self.folder / "brief.json", [msgspec.json.encode(brief)])

    @property
    def brief(self) -> AllocationConfig:
        return msgspec.json.decode((self.folder / "brief.json").read_bytes(), type=AllocationConfig)

    def begin_life(self) -> int:
        """From now on, any agents that came before find that they have a successor."""
        number = max(self.news.numbers, default=0) + 1
        self.news.path(number).touch(files.FILE_MODE, exist_ok=False)
        return number

    def clear(self) -> None:
        """Only the last file of the news stays, as the successor of all."""
        for name in set(files.names_in(self.folder)) - {self.news.path(self.news.numbers[-1]).name}:
            (self.folder / name).unlink(missing_ok=True)

    def invite(self, key: str, meeting: Meeting) -> None:
        """Only the run's owner can read the secret."""
        draft = files.draft_of(self._meeting(key))
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(msgspec.json.encode(meeting))
        draft.rename(self._meeting(key))

    def invitation(self, key: str) -> Meeting | None:
        with suppress(FileNotFoundError):
            if self._meeting(key).name in files.names_in(self.folder):
                return msgspec.json.decode(self._meeting(key).read_bytes(), type=Meeting)
        return None

    def withdraw_invitation(self, key: str) -> None:
        self._meeting(key).unlink()

    def _meeting(self, key: str) -> Path:
        return self.folder / f"meeting-{key}"

    def mark(self, kind: str, key: str) -> Path:
        """A file that the job's script leaves for the agents of the life with this key."""
        return self.folder / f"{kind}-{key}"


def poll_gap_s(quiet_s: float) -> float:
    """A sweep's trials come in quick succession, and a long training run says little."""
    return min(max(0.01, quiet_s / 10), 0.5)
