"""A worker's side of reports, collectives and signals.

A thread listens to the agent, so that a stop, or the agent's death, takes effect even while the
user's code is deep inside a library.
"""

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from runward._core.group import messages as m
from runward._failures.capture import write_failure
from runward._model.checkpoints import ValidationRequest
from runward._model.errors import RunwardError, UsageError
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._os import processes
from runward._protocol.worker import WARNINGS, Launch, Stop
from runward._store.checkpoints import bucket, remote
from runward._store.folder import Folder
from runward._values.metrics import freeze
from runward._worker.link import Link
from runward._worker.signals import Warnings
from runward._worker.staging import Upload, Work, prepare

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_ROW_BYTES = 1024 * 1024
STOPPED = 128 + signal.SIGTERM

_encode = msgspec.json.Encoder().encode
_current: "Session | None" = None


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
    def __init__(self, link: Link, launch: Launch) -> None:
        self.link, self.launch, self.rank = link, launch, launch.rank
        self.folder = Folder(Path(launch.root), launch.run)
        self.size = launch.world_size
        self.leaving = False
        """The process is on its way out, and a stop should let it finish."""
        self.disowned = False
        """This is a worker's forked child, which knows its rank and can't speak for it."""
        self.retry_on: tuple[Any, ...] = ()
        restored = launch.checkpoint
        self._first_report = self._reports = restored.row.report if restored else 0
        self._clock_zero = time.monotonic() - (restored.row.elapsed_s if restored else 0.0)
        self._blocked_s = 0.0
        self._turn = threading.RLock()
        self._answers: queue.SimpleQueue[m.Answer | None] = queue.SimpleQueue()
        self._waiting = self._stopped = self._was_held = False
        self._has_read = False
        self.warnings = Warnings(link, self.rank)
        self._uploads: ThreadPoolExecutor | None = None

    def open(self) -> None:
        global _current
        _current = self
        bucket.listen(self._hold)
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
        with self._turn:
            number = self._reports + 1
            elapsed_s = time.monotonic() - self._clock_zero
            attempt, saves = self.launch.attempt, upload is not None
            told = Row(attempt, number, time.time(), elapsed_s, frozen, self._blocked_s, saves)
            row = _encode(told) + b"\n"
            if len(row) > MAX_ROW_BYTES:
                raise UsageError("a report's metrics must fit in 1 MiB; save more in a checkpoint")
            if upload is None:
                self.link.send(m.Report(self.rank, row, None, validation))
                self._reports = number
            else:
                self._report_files(number, row, upload, validation)
            if self.launch.spec.judged:
                self.join(m.Op.VERDICT)
            self._blocked_s += time.monotonic() - called_at

    @property
    def reports(self) -> int:
        """How many this rank has made, counting those up to the checkpoint that it started from."""
        return self._reports

    def staging_folder(self) -> Path:
        """All ranks get the same one, until their next report, unless it is to be uploaded."""
        return self._real_folder.staging / self._staging_name

    def latest(self) -> str | None:
        """The location of the latest checkpoint, as of this rank's last report."""
        if not self._has_read:
            self._has_read = True
            self.link.send(m.Reads())
        if self._reports > self._first_report:
            return self.ask(m.AwaitCommits(self.rank)).latest
        return self.launch.checkpoint.location if self.launch.checkpoint else None

    def join(self, op: m.Op, value: bytes | None = None) -> m.Answer:
        return self.ask(*self.warnings.news, m.Join(self.rank, op, value))

    def end_trial(self) -> None:
        """Never returns. The trial finishes once every rank has made this rank's last report."""
        self.ask(m.AwaitCommits(self.rank))
        self.ask(m.Done())

    def ask(self, *messages: m.FromWorker) -> m.Answer:
        """The last is the question. A stop unwinds the user's code, `finally` blocks and all."""
        with self._turn:
            self._waiting = True
            self.link.send(*messages)
            answer = None if self._stopped else self._answers.get()
            if answer is None:
                raise SystemExit(STOPPED)
            self._waiting = False
            return answer

    def wants_retry(self, error: BaseException) -> bool:
        return any(_matches(rule, error) for rule in self.retry_on)

    def finish_uploads(self) -> None:
        if self._uploads is not None:
            self._uploads.shutdown()

    @property
    def _staging_name(self) -> str:
        own = f"-own-{self.rank}" if self.launch.spec.storage_url else ""
        return f"{self.launch.attempt}-{self._reports + 1}{own}"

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
        self.link.send(m.Report(self.rank, row, shard, validation))
        self._reports = number
        if not upload.in_background:
            self.ask(self._stage(number, steps), m.AwaitCommits(self.rank))
            return
        if self._uploads is None:
            from concurrent.futures import ThreadPoolExecutor

            self._uploads = ThreadPoolExecutor(1, "runward-upload")
        self._uploads.submit(lambda: self.link.send(self._stage(number, steps)))

    def _stage(self, number: int, steps: Iterable[Work]) -> m.Staged | m.Raised:
        """The report is made and others may wait for it, so an error here ends the attempt."""
        try:
            for step in steps:
                step()
        except BaseException as error:  # Such as a signal handler's `sys.exit`.
            fault = write_failure("a checkpoint", error)
            return m.Raised(self.rank, replace(fault, retry_wanted=self.wants_retry(error)))
        return m.Staged(self.rank, number)

    def _hold(self, reason: str) -> None:
        """A stop lets an upload finish, but not sit an outage out."""
        if self.disowned:
            return
        if self._stopped:
            os._exit(STOPPED)
        if not self.launch.validates:
            self.link.send(m.Held(reason))
        elif not self._was_held:
            print(f"{reason}; trying again", file=sys.stderr, flush=True)
        self._was_held = True

    def _listen(self) -> None:
        while (message := self.link.receive()) is not None:
            if isinstance(message, m.Answer):
                self._answers.put(message)
            elif isinstance(message, Stop):
                self._stop()
        processes.send_signal(processes.with_descendants([os.getpid()])[::-1], signal.SIGKILL)

    def _stop(self) -> None:
        """Do what SIGTERM would have done, had we not made it a mere warning."""
        self._stopped = True
        self._answers.put(None)
        if self.warnings.is_sigterm_unhandled and not self._waiting and not self.leaving:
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
