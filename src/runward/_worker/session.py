"""A worker's side of reports, collectives and signals.

A thread listens to the agent, so that a stop, or the agent's death, takes effect even while the
user's code is deep inside a library.
"""

import itertools
import os
import queue
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from msgspec.structs import replace

from runward._core.group import messages as m
from runward._failures.capture import write_failure
from runward._model.checkpoints import StateSave, ValidationRequest
from runward._model.errors import RunwardError, UsageError
from runward._model.records import ROOT
from runward._model.reports import Metrics, Row
from runward._os import processes
from runward._protocol.worker import WARNINGS, Launch, Stop
from runward._store.checkpoints import bucket, ranks, remote
from runward._store.checkpoints.checkpoint import OPENED_EVENT
from runward._store.checkpoints.inventory import METADATA
from runward._store.folder import Folder
from runward._values.metrics import freeze
from runward._worker.link import Link
from runward._worker.signals import Warnings
from runward._worker.staging import Upload, Work, prepare

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_ROW_BYTES = 1024 * 1024
STOPPED = 128 + signal.SIGTERM

Writer = Callable[[Path], StateSave | None]
"""Writes a rank's files into a new folder, and describes them. It may have none."""

_encode = msgspec.json.Encoder().encode
_current: "Session | None" = None


class Trained(Protocol):
    """What a session needs of the worker's `State`."""

    @property
    def holds_steps(self) -> bool:
        """Whether its memory has steps that no checkpoint may have."""

    @property
    def own_files(self) -> StateSave:
        """What to say of a checkpoint that the user has written."""

    def is_repeat(self) -> bool:
        """Whether the run had the report that is now being made before its checkpoint."""

    def answer_rescue(self, order: m.AskOffer | m.WriteRescue) -> None:
        """Called on a thread of its own, whatever the user's code is doing."""

    def note_end(self, *, is_clean: bool) -> None:
        """The user's code has ended."""


def is_worker() -> bool:
    return _current is not None


def current(caller: str, *, or_validation: bool = False, or_child: bool = False) -> "Session":
    if _current is None or (_current.disowned and not or_child):
        raise RunwardError(
            f"{caller} works only in a worker itself: in the function given to a trainer or a "
            "tuner, or in a script under `runward run`"
        )
    if _current.launch.validates and not or_validation:
        raise RunwardError(f"{caller} can't be used in a validation, which returns its metrics")
    return _current


def enclosing_trial() -> str | None:
    """The id of the trial that this process belongs to, if it does to one."""
    if _current is None or _current.launch.run == ROOT:
        return None
    return f"{_current.launch.spec.token}_{_current.launch.run}"


class Session:
    """The state behind `report()` and `get_checkpoint()` in one worker process."""

    def __init__(self, link: Link, launch: Launch) -> None:
        self.link, self.launch, self.rank = link, launch, launch.rank
        self.folder = Folder(Path(launch.root), launch.run)
        self.size = launch.world_size
        self.leaving = False
        """The process is on its way out, and a stop should let it finish."""
        self.disowned = False
        """This is a worker's forked child, which knows its rank but can't report."""
        self.is_last_step = False
        """The trial is to save and stop, as soon as its loop is between two steps."""
        self.retry_on: tuple[Any, ...] = ()
        self.state: Trained | None = None
        restored = launch.checkpoint
        self._first_report = self._reports = restored.row.report if restored else 0
        self._clock_zero = time.monotonic() - (restored.row.elapsed_s if restored else 0.0)
        self._blocked_s = 0.0
        self._lock = threading.RLock()
        self._answers: queue.SimpleQueue[m.Answer | None] = queue.SimpleQueue()
        self.is_waiting = self._stopped = self._had_outage = False
        self._saves = itertools.count(1)
        self._has_read = self._is_watching = False
        self.warnings = Warnings(link, self.rank)
        self._uploads: ThreadPoolExecutor | None = None

    def open(self) -> None:
        global _current
        _current = self
        bucket.listen(self._on_outage)
        os.register_at_fork(after_in_child=self._disown)
        if self.launch.validates:
            for number in WARNINGS:
                signal.signal(number, signal.SIG_DFL)
        else:
            self.warnings.listen()
        threading.Thread(target=self._listen, name="runward-session", daemon=True).start()

    def report(
        self,
        metrics: Mapping[str, Any],
        upload: Upload | None,
        validation: ValidationRequest | None,
    ) -> None:
        called_at, frozen = time.monotonic(), freeze(metrics)
        with self._lock:
            number = self._reports + 1
            row = _encode(self.row(number, frozen, upload is not None)) + b"\n"
            if len(row) > MAX_ROW_BYTES:
                raise UsageError("a report's metrics must fit in 1 MiB; save more in a checkpoint")
            if upload is None:
                self.link.send(m.Report(self.rank, row, None, validation))
                self._reports = number
            else:
                self._report_files(number, row, upload, validation)
            if self.launch.spec.judged:
                self.is_last_step |= self.join(m.Op.VERDICT).is_last_step
            self._blocked_s += time.monotonic() - called_at

    @property
    def reports(self) -> int:
        """The number of this rank's reports, with those up to the checkpoint it started from."""
        return self._reports

    def row(self, report: int, metrics: Metrics, has_checkpoint: bool = False) -> Row:
        attempt, elapsed_s = self.launch.attempt, time.monotonic() - self._clock_zero
        return Row(
            attempt, report, time.time(), elapsed_s, metrics, self._blocked_s, has_checkpoint
        )

    def save(self, row: Row, write: Writer, *, is_rescue: bool = False) -> None:
        """Stage files of a `State` that belong to no report. Any thread may call this."""
        launch, number, shard = self.launch, next(self._saves), None
        folder = self.state_folder(number)
        if state := write(folder):
            url = remote.url_of(launch.spec.storage_url, launch.run)
            tag = zlib.crc32(f"{launch.tag} {number} {is_rescue}".encode())
            place = url and remote.place_for(url, row.report, f"{tag:08x}")
            upload = Upload(str(folder), None, move=True, leave=False, in_background=True)
            shard, steps = prepare(self._real_folder, upload, folder, place, launch)
            for step in steps:
                step()
            shard = replace(shard, state=state)
        self.link.send(m.Saved(self.rank, row, shard, is_rescue))

    def state_folder(self, save: int = 0) -> Path:
        """Where this rank stages a `State`: for its next report, or for a numbered save."""
        return self._real_folder.staging / f"{self._staging_name}-state-{save}-{self.rank}"

    def staging_folder(self) -> Path:
        """This rank's own folder for the files of its next report."""
        return self._real_folder.staging / f"{self._staging_name}-own-{self.rank}"

    def latest(self) -> str | None:
        """The location of the latest checkpoint, as of this rank's last report."""
        if self._reports > self._first_report or self.state:
            return self.ask(m.AwaitCommits(self.rank)).latest
        return self.launch.checkpoint.location if self.launch.checkpoint else None

    def note_read(self, location: str | None) -> None:
        """Tell the agent if this is the checkpoint that the attempt was given to continue from."""
        given = self.launch.checkpoint
        if not (self._has_read or self.disowned) and (given is None or given.location == location):
            self._has_read = True
            self.link.send(m.Reads())

    def watch_for_read(self) -> None:
        """From now on, opening the attempt's checkpoint by any path counts as reading it."""
        given = self.launch.checkpoint
        if given is None or self._has_read or self._is_watching:
            return
        self._is_watching, whole = True, self.folder.locate(given.location)
        view = self.folder.views / f"rank-{self.rank}" / os.path.basename(whole)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in ("open", OPENED_EVENT) and not self._has_read:
                path = str(arguments[0])
                is_inside = f"{path}/".startswith((f"{whole}/", f"{view}/"))
                if is_inside and not path.endswith((ranks.INDEX, METADATA)):
                    self.note_read(given.location)

        sys.addaudithook(audit)

    def join(self, op: m.Op, value: bytes | None = None) -> m.Answer:
        return self.ask(*self.warnings.news, m.Join(self.rank, op, value))

    def end_trial(self) -> None:
        """Block for good. The trial finishes once every rank has made this rank's last report."""
        self.ask(m.AwaitCommits(self.rank))
        self.ask(m.Done())

    def ask(self, *messages: m.FromWorker) -> m.Answer:
        """Send messages and await the last one's answer. A stop raises SystemExit instead."""
        with self._lock:
            self.is_waiting = True
            self.link.send(*messages)
            answer = None if self._stopped else self._answers.get()
            if answer is None:
                raise SystemExit(STOPPED)
            self.is_waiting = False
            return answer

    def wants_retry(self, error: BaseException) -> bool:
        return any(_matches(rule, error) for rule in self.retry_on)

    def finish_uploads(self) -> None:
        if self._uploads is not None:
            self._uploads.shutdown()

    @property
    def _staging_name(self) -> str:
        return f"{self.launch.attempt}-{self._reports + 1}"

    @cached_property
    def _real_folder(self) -> Folder:
        return Folder(self.folder.root.resolve(), self.folder.run)

    def _report_files(
        self, number: int, row: bytes, upload: Upload, validation: ValidationRequest | None
    ) -> None:
        url = remote.url_of(self.launch.spec.storage_url, self.launch.run)
        place = url and remote.place_for(url, number, self.launch.tag)
        target = Path(f"{self._real_folder.staging}/{self._staging_name}-rank-{self.rank}")
        shard, steps = prepare(self._real_folder, upload, target, place, self.launch)
        # Told first, so that the agent drafts the manifest while the files are copied and flushed.
        self.link.send(m.Report(self.rank, row, replace(shard, state=upload.state), validation))
        self._reports = number
        if not upload.in_background:
            self.ask(self._stage(number, steps), m.AwaitCommits(self.rank))
            return
        if self._uploads is None:
            from concurrent.futures import ThreadPoolExecutor

            self._uploads = ThreadPoolExecutor(1, "runward-upload")
        self._uploads.submit(lambda: self.link.send(self._stage(number, steps)))

    def _stage(self, number: int, steps: Iterable[Work]) -> m.Staged | m.Raised:
        """Copy and flush the files. Other ranks wait for them, so an error ends the attempt."""
        try:
            for step in steps:
                step()
        except BaseException as error:  # Such as a signal handler's `sys.exit`.
            return self.unwritten(error)
        return m.Staged(self.rank, number)

    def unwritten(self, error: BaseException) -> m.Raised:
        fault = write_failure("a checkpoint", error)
        return m.Raised(self.rank, replace(fault, retry_wanted=self.wants_retry(error)))

    def _on_outage(self, reason: str) -> None:
        """Report that the storage is out of reach. A worker that was stopped doesn't wait."""
        if self.disowned:
            return
        if self._stopped:
            os._exit(STOPPED)
        if not self.launch.validates:
            self.link.send(m.Held(reason))
        elif not self._had_outage:
            print(f"{reason}; trying again", file=sys.stderr, flush=True)
        self._had_outage = True

    def _listen(self) -> None:
        while (message := self.link.receive()) is not None:
            if isinstance(message, m.Answer):
                self._answers.put(message)
            elif isinstance(message, Stop):
                self._stop()
            elif isinstance(message, m.AskOffer | m.WriteRescue):
                self._answer_rescue(message)
        processes.send_signal(processes.with_descendants([os.getpid()])[::-1], signal.SIGKILL)

    def _answer_rescue(self, order: m.AskOffer | m.WriteRescue) -> None:
        if self.state is None:
            self.link.send(m.Offer(self.rank, ()))
        else:
            threading.Thread(target=self.state.answer_rescue, args=[order], daemon=True).start()

    def _stop(self) -> None:
        """Do what SIGTERM would have done, had we not made it a mere warning."""
        self._stopped = True
        self._answers.put(None)
        if self.warnings.is_sigterm_unhandled and not self.is_waiting and not self.leaving:
            self.finish_uploads()
            os._exit(STOPPED)

    def _disown(self) -> None:
        """A forked child, such as a data loader's, is no worker."""
        if not self.disowned:
            self.disowned = True
            self.link.close()


def _matches(rule: Any, error: BaseException) -> bool:
    if isinstance(rule, type):
        return isinstance(error, rule)
    try:
        return bool(rule(error))
    except Exception as second:
        print(f"runward: retry_on raised {second!r}, so there is no retry", file=sys.stderr)
        return False
