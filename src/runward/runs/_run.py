"""A handle on a run, which reads its folder afresh each time that it is asked."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from runward._core.errors import RunBusyError, RunEndedError, RunwardError, UsageError
from runward._core.history import live_jobs
from runward._core.records import ROOT
from runward._store import requests
from runward._store.catalog import Catalog
from runward._store.export import export
from runward._store.folder import Folder, StrPath, find_run, storage
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot

if TYPE_CHECKING:
    from runward.runs._grid import ResultGrid
    from runward.runs._result import Result

ANSWER_WAIT_S = 60.0


def get(name_or_path: StrPath, *, storage_path: StrPath | None = None) -> "Run":
    """The run of that name or at that path. A trial is named `SWEEP/trial_00003`."""
    return Run(find_run(name_or_path, storage_path))


def find(
    *, status: str | None = None, kind: str | None = None, storage_path: StrPath | None = None
) -> list["Run"]:
    """The runs in storage, oldest first. Those whose journal can't be read are left out."""
    catalog = Catalog(storage(storage_path))
    return [
        Run(catalog.folder(run.name))
        for run in catalog.listings()
        if run.is_readable and status in (None, run.status) and kind in (None, run.kind)
    ]


class Run:
    """Get one from `runs.get`, `runs.find` or a trainer's `start()`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def name(self) -> str:
        return self._folder.name

    @property
    def path(self) -> str:
        return str(self._folder.path)

    @property
    def status(self) -> str:
        """Such as "RUNNING", "PAUSED", "UNATTENDED" or "FINISHED"."""
        return Snapshot.read(self._folder).status

    def export(self) -> dict[str, Any]:
        """What `runward status --json` prints."""
        return export(Snapshot.read(self._folder))

    def wait(self, timeout_s: float | None = None) -> str:
        """Wait until the run ends or has no controller, and return its status then.

        Raises:
            TimeoutError: If that takes longer than `timeout_s`.
        """
        for snapshot in watch(self._folder, math.inf if timeout_s is None else timeout_s):
            if not snapshot.attended:
                return snapshot.status
        raise TimeoutError(f"{self.name} has not ended within {timeout_s} s")

    def result(self) -> "Result | ResultGrid":
        """Wait for the end and give the result, whose `error` says if the run failed."""
        from runward.runs._grid import ResultGrid
        from runward.runs._result import result_of

        status, snapshot = self.wait(), Snapshot.read(self._folder)
        if not snapshot.run.is_terminal:
            raise RunwardError(f"{self.name} is {status} and has no controller: resume() it first")
        return ResultGrid(snapshot) if snapshot.kind == "sweep" else result_of(snapshot)

    def abort(self) -> None:
        """Stop the run, and return once it has ended. It can be resumed later.

        If a batch job's scheduler is out of reach this returns early, and its controller keeps
        trying.
        """
        took_over = False
        while not (snapshot := Snapshot.read(self._folder)).run.is_terminal:
            if snapshot.attended:
                ask(snapshot, requests.Kind.ABORT)
            elif took_over:
                raise RunwardError(f"the abort was cut short: see {self._folder.controller_log}")
            else:
                took_over = _abort_in_background(self._folder)
            for now in watch(self._folder, math.inf):
                if now.run.is_aborting and _is_cut_off(now):
                    return
                if not now.attended:
                    break

    def pause(self) -> None:
        """Let no new attempt or trial start until `resume`. Workers that run are left running."""
        _refuse_part(self._folder, "pause")
        if (snapshot := Snapshot.read(self._folder)).attended:
            ask(snapshot, requests.Kind.PAUSE)

    def resume(self, *, detach: bool = False) -> None:
        """Tell the run's controller to go on or, if it has none, become it.

        Becoming it blocks until the run ends, unless `detach` puts the controller in the
        background. A FINISHED run is left as it is.
        """
        resume(self._folder, detach=detach)


def _is_cut_off(snapshot: Snapshot) -> bool:
    """Whether a batch job that is to be cancelled has trouble reaching its scheduler."""
    if snapshot.kind == "job":
        return bool(snapshot.run.reason)
    return any(job.reason for job in live_jobs(snapshot.journal.histories).values())


def _refuse_part(folder: Folder, verb: str) -> None:
    if folder.run != ROOT:
        is_trial = folder.run.startswith("trial_")
        what, owner = ("a trial", "its sweep") if is_trial else ("a run's job", "that run")
        raise UsageError(f"{folder.name} is {what}: {verb} {owner}, {folder.root.name}")


def _abort_in_background(folder: Folder) -> bool:
    """Returns whether a controller was started for it."""
    from runward._controller.attend import detach

    _refuse_part(folder, "abort")
    with suppress(RunBusyError, RunEndedError):
        detach(Intent(str(folder.root), abort="aborted on request"))
        return True
    return False


def resume(folder: Folder, *, detach: bool) -> bool:
    """Returns whether a new controller was started."""
    from runward._controller import attend

    _refuse_part(folder, "resume")
    snapshot, intent = Snapshot.read(folder), Intent(str(folder.root))
    if snapshot.attended:
        attend.log_in(intent)
        if ask(snapshot, requests.Kind.RESUME):
            return False
    try:
        if detach:
            attend.detach(intent)
        elif attend.attend(intent).interrupted:
            raise KeyboardInterrupt
    except (RunBusyError, RunEndedError):
        return False
    return True


def ask(snapshot: Snapshot, kind: requests.Kind) -> bool:
    """Wait until the controller takes a request. False if it goes away first."""
    path = requests.send(snapshot.folder, kind, snapshot.journal.segments)
    for now in watch(snapshot.folder, ANSWER_WAIT_S):
        if not path.exists():
            return True
        if not now.attended:
            path.unlink(missing_ok=True)
            return False
    holder = snapshot.journal.holder
    raise RunwardError(
        f"the controller (process {holder.pid if holder else '?'}) has not answered in "
        f"{ANSWER_WAIT_S:g} s, and may be suspended. It will {kind} when it wakes."
    )


def watch(folder: Folder, timeout_s: float) -> Iterator[Snapshot]:
    """The run, again and again. A large one is read less often."""
    started, snapshot = time.monotonic(), Snapshot.read(folder)
    until = started + timeout_s
    while True:
        yield snapshot
        now = time.monotonic()
        if now >= until:
            return
        time.sleep(min(max(0.03, 3 * (now - started)), 2.0, until - now))
        started, snapshot = time.monotonic(), snapshot.refreshed()
