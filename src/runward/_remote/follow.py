"""Showing a run on another host as its own controller would, until it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from runward._backends.base import NoBackend
from runward._batch.transport import LockedOutError
from runward._model.errors import RunBusyError, RunEndedError, RunwardError
from runward._model.records import Entry, Role
from runward._model.states import UNATTENDED
from runward._os.terminal import Terminal
from runward._present.console import open_console
from runward._present.reporter import Reporter
from runward._protocol import remote as p
from runward._protocol.controller import Lines, Progress
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.sites import site_at
from runward._remote.watching import steer, updates
from runward._store.folder import Folder
from runward._store.follower import FileFollower
from runward._store.journal.segments import journal_before, read_on
from runward._store.logs import logs_of, source_of
from runward._store.snapshot import Snapshot

MAX_REVIVALS = 3


def follow(folder: Folder, started: p.Started) -> tuple[Snapshot, bool]:
    """Returns the run as it has ended, and whether Ctrl-C has aborted it."""
    with ExitStack() as stack:
        follower = _Follower(folder, started, stack)
        try:
            return follower.run(), False
        except KeyboardInterrupt:
            follower.say("aborting. Press Ctrl-C again to leave without waiting for that")
            _abort(folder)
            return follower.run(), True
        except LockedOutError as error:
            raise LockedOutError(
                f"{error}. The run goes on. To log in and wait for it: runward wait {folder.handle}"
            ) from None


def _abort(folder: Folder) -> None:
    connection_to(site_at(folder)).may_prompt = True  # A person is there.
    try:
        steer(folder, "abort", None)
    except (UnreachableError, LockedOutError) as error:
        raise RunwardError(
            f"{error}. The run may go on. To end it: runward abort {folder.handle}"
        ) from None


class _Follower:
    """Feeds a `Reporter` the mirror's new records and output."""

    def __init__(self, folder: Folder, started: p.Started, stack: ExitStack) -> None:
        self._folder, self._stack, self._offsets = folder, stack, started.logs
        self._journal = journal_before(folder.journal, started.segment)
        self._console = open_console()
        self._reporter: Reporter | None = None
        self._logs: dict[Path, tuple[FileFollower, Terminal]] = {}
        self._done: set[str] = {name for name, run in self._journal.tree.items() if run.is_terminal}
        self._fruitless, self._revived_at = 0, -1

    def say(self, text: str) -> None:
        self._console.write(f"runward: {text}")

    def run(self) -> Snapshot:
        for is_fresh in updates(self._folder, self.say, is_whole=True):
            snapshot = self._show()
            if snapshot.run.is_terminal:
                break
            if is_fresh and snapshot.status == UNATTENDED:
                self._revive(snapshot)
        return snapshot

    def _show(self) -> Snapshot:
        """What a run has printed comes before the records that followed it."""
        tree, (self._journal, entries) = (
            self._journal.tree,
            read_on(self._folder.journal, self._journal),
        )
        if self._journal.tree is not tree:
            raise RunwardError(f"another run has taken the name {self._folder.name}")
        shown: set[str] = set()
        for entry in entries:
            self._report(entry, shown)
        reporter = self._opened()
        for run in tree.keys() - self._done - shown:
            self._show_output(reporter, run)
        snapshot = Snapshot(self._folder, self._journal, held=self._is_held)
        for run, history in tree.items():
            is_training = history.open_attempt and history.open_attempt.workers
            if is_training and (row := snapshot.of(run).last):
                reporter.show(run, Progress(row))
        reporter.refresh()
        return snapshot

    @property
    def _is_held(self) -> bool:
        return bool((seen := self._folder.mirror_now) and seen.held)

    def _report(self, entry: Entry, shown: set[str]) -> None:
        reporter, run = self._opened(), self._journal.tree[entry.run]
        self._done.discard(entry.run)
        has_ended = run.attempts and (run.attempts[-1].failure or run.attempts[-1].ended_at)
        if (has_ended and run.attempts[-1].workers and entry.run not in shown) or run.is_terminal:
            shown.add(entry.run)
            self._show_output(reporter, entry.run)
        reporter.report([entry])
        if run.is_terminal:
            self._done.add(entry.run)

    def _opened(self) -> Reporter:
        if self._reporter is None:
            snapshot = Snapshot.of_tree(self._folder, self._journal.tree)
            reporter = Reporter(snapshot, self._console, NoBackend())
            self._reporter = self._stack.enter_context(reporter)
        return self._reporter

    def _show_output(self, reporter: Reporter, run: str) -> None:
        history = self._journal.tree[run]
        for path in () if history.role is Role.ALLOCATION else logs_of(self._folder.of(run)):
            if lines := list(self._new_lines(path, is_last=history.is_terminal)):
                reporter.show(run, Lines(source_of(path), False, lines))

    def _new_lines(self, path: Path, *, is_last: bool) -> Iterator[str]:
        name = str(path.relative_to(self._folder.root))
        file, terminal = self._logs.get(path) or (
            FileFollower(path, self._offsets.get(name, 0)),
            Terminal(),
        )
        self._logs[path] = file, terminal
        for chunk in file.read_chunks():
            yield from terminal.feed(chunk)
        if is_last:
            self._offsets[name] = self._logs.pop(path)[0].offset
            yield from terminal.finish()

    def _revive(self, snapshot: Snapshot) -> None:
        """A person waits, so a run that no job can carry on gets a controller on the login node."""
        jobs = len(snapshot.allocations)
        self._fruitless, self._revived_at = self._fruitless * (jobs == self._revived_at) + 1, jobs
        if self._fruitless > MAX_REVIVALS:
            raise RunwardError(
                f"{self._folder.name} keeps losing its controller: see controller.log in "
                f"{self._folder.place}. To go on: runward resume {self._folder.handle}"
            )
        with suppress(RunBusyError, RunEndedError, UnreachableError):
            steer(self._folder, "carry on", None)
