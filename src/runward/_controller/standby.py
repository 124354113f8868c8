"""The process in each of a run's batch jobs that takes the run over when no controller holds it.

Until then it imports little, and only watches the lease. Job scripts call `main`, so its name and
its arguments must not change.
"""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runward._core.handover import FOLLOW_UP_LIMIT_S, MAX_FRUITLESS_TAKEOVERS
from runward._model.errors import RunBusyError, RunEndedError, RunwardError
from runward._model.reasons import Why
from runward._os.processes import exists
from runward._store import files, requests
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.lease import BEAT_S, STALE_S, last_sign, read_when_vacant
from runward._store.journal.segments import Journal, holders
from runward._store.standby import StandbyFolder

if TYPE_CHECKING:
    from runward._batch.inside import HostJob

LOOK_S = 0.5
STORAGE_WAIT_S = 30.0
"""How long a job whose work has ended, and which may hold GPUs, waits for failing storage."""


def main(root: str, run_token: str, shell: str, name: str = "", *of_script: str) -> None:
    """`shell` is the pid of the job's own shell, and `name` the job's if it is an allocation.

    If the job's script has been started, its pid and the token of its agents follow.
    """
    standby = Standby(Folder(Path(root)), run_token, int(shell), name, *of_script)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # These warn the workers.
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTERM, standby.on_sigterm)
    try:
        standby.run()
    except RunwardError as error:
        sys.exit(f"runward: no controller can run in this job: {error}")


class Standby:
    """Watches the lease while its job has work, and once more when that has ended."""

    def __init__(
        self, folder: Folder, token: str, shell: int, name: str, script: str = "", agents: str = ""
    ) -> None:
        self._folder, self._marks, self._token = folder, StandbyFolder(folder), token
        self._shell, self._name, self._agents = shell, name, agents
        self._script = int(script) if script else None
        self._environment = dict(os.environ)
        self._host: HostJob | None = None
        self._is_signalled = False
        self._sign: object = None
        self._changed_at = -math.inf
        """When the heartbeat was last seen to move."""
        self._yielding_since = math.inf

    def on_sigterm(self, *_: object) -> None:
        self._is_signalled = True
        if self._host:
            self._host.is_signalled = True

    def run(self) -> None:
        if not self._name:  # The follow-up job must not be taken for one that is yet to come.
            for id_ in self._marks.marked("follow-up"):
                self._marks.mark("follow-up", id_).unlink(missing_ok=True)
        try:
            if self._has_script:
                with suppress(OSError):
                    self._marks.put("ready", self._name)
            while self._has_script and not self._is_signalled:
                with suppress(OSError):
                    if not self._seems_held() and self._take_over():
                        return
                self._sleep()
        finally:
            with suppress(OSError):
                self._marks.mark("ready", self._name).unlink()
        self._look_last()

    def _look_last(self) -> None:
        until = time.monotonic() + (STORAGE_WAIT_S if self._name else FOLLOW_UP_LIMIT_S / 5)
        while not self._is_signalled:
            try:
                if not self._seems_held() and self._take_over():
                    return
                if not (self._is_yielding() or (time.monotonic() < until and self._is_next())):
                    return
            except OSError:
                if time.monotonic() > until:
                    raise
            time.sleep(LOOK_S)

    def _is_next(self) -> bool:
        """A follow-up job may start while the controller in a job that has ended is still dying."""
        if self._name or self._marks.marked("follow-up"):
            return False
        return next(holders(self._folder.journal)).yields

    @property
    def _has_script(self) -> bool:
        return self._script is not None and exists(self._script)

    def _sleep(self) -> None:
        until = time.monotonic() + LOOK_S
        while self._has_script and time.monotonic() < until:
            time.sleep(0.05)

    def _seems_held(self) -> bool:
        before, self._sign = self._sign, last_sign(self._folder)
        if before and self._sign != before:
            self._changed_at = time.monotonic()
        return bool(self._sign) and time.monotonic() - self._changed_at < BEAT_S + 2 * LOOK_S

    def _is_yielding(self) -> bool:
        """A person's controller has asked for the run, and has a while to take it."""
        is_asked, now = requests.is_asked(self._folder, requests.Kind.YIELD), time.monotonic()
        self._yielding_since = min(self._yielding_since, now) if is_asked else math.inf
        return is_asked and now - self._yielding_since < STALE_S

    def _take_over(self) -> bool:
        """Control the run for as long as this job should. Returns whether nothing is left to do."""
        try:
            journal = None if self._is_yielding() else read_when_vacant(self._folder)
        except RunBusyError:
            self._changed_at = time.monotonic()
            return False
        if journal is None:
            return False
        from runward._backends.batch.settings import token_of

        root = journal.tree.root if journal.tree else None
        if root is None or token_of(root.spec) != self._token or root.is_terminal:
            return True
        host = self._host = self._host or self._enter(journal)
        host.is_signalled |= self._is_signalled
        if host.is_being_ended:
            return True
        with suppress(RunBusyError, RunEndedError):
            self._control(journal, host)
            return host.is_being_ended or not (self._has_script or self._is_yielding())
        return False

    def _control(self, journal: Journal, host: "HostJob") -> None:
        from runward._controller.hosting import control
        from runward._controller.takeover import take_over
        from runward._present.console import Console

        takeovers = self._marks.takeovers.with_another(journal.tree)
        warning = Why.TAKEOVERS_FRUITLESS(count=MAX_FRUITLESS_TAKEOVERS)
        intent = Intent(str(self._folder.root), carries_on=True, hands_over=True)
        if takeovers.count > MAX_FRUITLESS_TAKEOVERS + 1:
            raise RunwardError("too many have taken the run over in vain")
        lease = take_over(intent, [warning] * takeovers.are_fruitless)
        with suppress(OSError):
            self._marks.takeovers = takeovers
        if takeovers.are_fruitless:
            with lease:
                raise RunwardError("too many have taken the run over in vain")
        with suppress(OSError):
            log = files.open_to_append(self._folder.controller_log)
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
        try:
            control(lease, Console, host=host)
        except RunwardError as error:  # The lease was lost, or the storage has failed for now.
            print(f"runward: {error}", file=sys.stderr, flush=True)
            raise RunBusyError from None

    def _enter(self, journal: Journal) -> "HostJob":
        """From here on, this process looks to the scheduler's commands like one outside a job."""
        import psutil

        from runward._backends.batch.settings import settings_of
        from runward._batch.inside import HostJob
        from runward._batch.runner import scheduler_for

        spec = journal.tree.root.spec
        settings = settings_of(spec)
        assert settings is not None
        scheduler = scheduler_for(settings.cluster)
        id_, submitted_with = os.environ[scheduler.job_id_variable], self._environment
        with suppress(psutil.Error):  # Set-up lines would otherwise add up from job to job.
            submitted_with = psutil.Process(self._shell).environ()

        def is_the_jobs(key: str, value: str) -> bool:
            is_scratch = key in ("TMPDIR", "TMP", "TEMP") and id_.partition(".")[0] in value
            is_named = key == scheduler.job_id_variable or scheduler._allocations.is_of_job(key)
            return is_named or is_scratch

        for key in [key for key, value in os.environ.items() if is_the_jobs(key, value)]:
            del os.environ[key]
        with suppress(OSError):
            os.chdir(spec.training.origin.cwd if spec.training else self._folder.root)
        return HostJob(
            scheduler,
            id_,
            self._name or None,
            self._folder.of(self._name).job / "attempt-1.outcome" if self._name else None,
            self._script,
            self._agents,
            self._environment,
            {key: value for key, value in submitted_with.items() if not is_the_jobs(key, value)},
        )
