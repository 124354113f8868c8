"""A run as its records describe it. Controllers and readers fold records the same way."""

from collections.abc import Iterable, Iterator
from typing import Any, assert_never

import msgspec
from msgspec.structs import replace

from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus, KeptCheckpoint, Manifest
from runward._model.data import Data
from runward._model.exit_codes import Exit, ExitCode
from runward._model.faults import Failure, Fault, Kind
from runward._model.jobs import Submission
from runward._model.reports import Row
from runward._model.retry import Decision, Spent
from runward._model.spec import JobSpec, Spec, SweepSpec, TrainSpec, TrialSpec, inputs
from runward._model.states import HIDDEN, TERMINAL, State
from runward._values.metrics import numeric_names

MAX_WARNINGS = 20
ALL_RETURNED = Exit.SUCCESS.because("all workers returned")


class Attempt(msgspec.Struct, omit_defaults=True):
    number: int
    started_at: float
    checkpoint: str | None = None
    """The one that it read, and so continued from."""
    workers: tuple[r.Worker, ...] = ()
    job: Submission | None = None
    allocation: str | None = None
    failure: Failure | None = None
    decision: Decision | None = None
    ended_at: float | None = None
    returned: bool = False
    has_saved: bool = False
    ran_with: TrainSpec | TrialSpec | None = None
    """The run's spec at the time, if it has since been given another config or other arguments."""


class Validation(Data, frozen=True):
    """A validation that has settled. It is remembered even if its checkpoint is deleted."""

    checkpoint: str
    status: CheckpointStatus
    row: Row
    """The checkpoint's report, with the validation's metrics joined to it."""
    fault: Fault | None = None
    duration_s: float | None = None
    """Of its last try. None if it never started."""
    returned: tuple[str, ...] = ()
    """The names of the numbers that the validation itself gave."""


class History(msgspec.Struct, omit_defaults=True):
    spec: Spec
    created_at: float
    updated_at: float = 0.0
    state: State = State.INITIALIZING
    status: State = State.INITIALIZING
    """The last state that wasn't hidden."""
    reason: str = ""
    waiting: str = ""
    pause_wanted: bool = False
    outcome: ExitCode | None = None
    success: ExitCode | None = None
    """Set once the work itself is done, even if an abort then cuts validations short."""
    spent: Spent = Spent()
    attended_s: float = 0.0
    """The time spent under a controller and not paused."""
    state_s: dict[State, float] = {}
    """The time in each state, under a controller. Not kept for trials, of which there are many."""
    blocked_s: float = 0.0
    """Rank 0's time inside `report()`, in the attempts that have ended."""
    attempts: list[Attempt] = []
    first_attempt: int = 0
    """The reports of earlier attempts no longer count."""
    checkpoints: dict[int, KeptCheckpoint] = {}
    next_index: int = 0
    validations: list[Validation] = []
    validating: dict[int, float] = {}
    """When each validation in flight started, by its checkpoint's index."""
    last: Row | None = None
    value: Any = None
    value_file: str | None = None
    reads_checkpoints: bool = False
    handles_warnings: bool = False
    warnings: list[str] = []

    @property
    def is_terminal(self) -> bool:
        return self.state in TERMINAL

    @property
    def is_aborting(self) -> bool:
        return self.outcome is not None and self.outcome.status == Exit.ABORTED

    @property
    def stopped_early(self) -> bool:
        return self.state is State.FINISHED and not any(a.returned for a in self.attempts)

    @property
    def can_resume(self) -> bool:
        """Whether its code has shown that a restart would go on from where it was."""
        return self.reads_checkpoints or self.handles_warnings

    @property
    def exit_code(self) -> ExitCode | None:
        return self.outcome if self.is_terminal else None

    @property
    def latest(self) -> Manifest | None:
        return next((kept.manifest for kept in reversed(self.checkpoints.values())), None)

    @property
    def pending(self) -> list[Manifest]:
        return [kept.manifest for kept in self.checkpoints.values() if kept.is_pending]

    @property
    def failed_checkpoints(self) -> list[KeptCheckpoint]:
        return [kept for kept in self.checkpoints.values() if kept.has_failed]

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended_at is None else None

    @property
    def next_attempt(self) -> int:
        return self.attempts[-1].number + 1 if self.attempts else 1

    @property
    def last_failed(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.failure), None)

    @property
    def fatal(self) -> Failure | None:
        """The failure that made the run ERRORED."""
        attempt, code = self.last_failed, self.exit_code
        if attempt and attempt.failure and code and code.status == attempt.failure.cause.exit:
            return attempt.failure
        return None

    def attend_until(self, time: float) -> None:
        if (passed_s := time - self.updated_at) > 0:
            if self.state is not State.PAUSED:
                self.attended_s += passed_s
            if not isinstance(self.spec, TrialSpec):
                self.state_s[self.state] = self.state_s.get(self.state, 0.0) + passed_s

    def apply(self, record: r.Record, time: float) -> None:
        if not isinstance(record, r.Opened):
            self.attend_until(time)
        self.updated_at = time
        match record:
            case r.Opened():
                self._open(record)
            case r.Moved(state, reason):
                self.state, self.reason = state, reason
                if state not in HIDDEN:
                    self.status = state
            case r.Concluded(outcome):
                self.outcome = outcome
                if outcome.status == Exit.SUCCESS:
                    self.success = outcome
            case r.PauseChanged(wanted):
                self.pause_wanted = wanted
            case r.Noted(warning):
                self.warnings = [*self.warnings, warning][-MAX_WARNINGS:]
            case r.Waiting(reason):
                self.waiting = reason
            case r.AttemptStarted(number, checkpoint, at, allocation):
                self.attempts.append(Attempt(number, at or time, checkpoint, allocation=allocation))
                self.reads_checkpoints |= checkpoint is not None
            case r.CheckpointRead(checkpoint):
                self.attempts[-1].checkpoint, self.reads_checkpoints = checkpoint, True
            case r.WarningHandled():
                self.handles_warnings = True
            case r.WorkersReady(workers):
                self.attempts[-1].workers = workers
            case r.JobChanged(job):
                self.attempts[-1].job = job
            case r.Delayed(reason):
                self.reason = reason
            case r.AttemptFailed(failure, decision):
                self.attempts[-1].failure, self.attempts[-1].decision = failure, decision
                self.spent = decision.spent
            case r.AttemptEnded(last, returned, value, at, value_file):
                self.attempts[-1].ended_at, self.attempts[-1].returned = at or time, returned
                self.last, self.value, self.value_file = last or self.last, value, value_file
                if returned and self.outcome is None:  # A crash may come before `Concluded`.
                    self.success = ALL_RETURNED
                self.blocked_s += last.blocked_s if last else 0.0
            case r.CheckpointCommitted(manifest):
                self._keep(manifest, time)
            case r.CheckpointDropped(index):
                del self.checkpoints[index]
            case r.ValidationStarted(index):
                self.validating[index] = time
            case r.ValidationEnded():
                self._settle(record, time)
            case _:
                assert_never(record)

    def _open(self, record: r.Opened) -> None:
        if isinstance(self.spec, TrainSpec | TrialSpec) and inputs(self.spec) != inputs(
            record.spec
        ):
            for attempt in self.attempts:
                attempt.ran_with = attempt.ran_with or self.spec
        self.spec, self.spent, self.outcome = record.spec, record.spent, record.outcome
        self.state = self.status = State.INITIALIZING
        self.reason, self.waiting, self.pause_wanted, self.warnings = "", "", False, []
        self.validating = {}
        if record.outcome is None:
            self.success = None
        if record.from_scratch:
            self.checkpoints, self.validations, self.last = {}, [], None
            self.first_attempt, self.value, self.value_file = self.next_attempt, None, None
            self.reads_checkpoints = self.handles_warnings = False
        if record.revalidate:
            failed = {kept.manifest.name: kept for kept in self.failed_checkpoints}
            self.validations = [done for done in self.validations if done.checkpoint not in failed]
            for kept in failed.values():
                kept.status = CheckpointStatus.PENDING_VALIDATION

    def _keep(self, manifest: Manifest, time: float) -> None:
        wanted = manifest.validation is not None
        status = CheckpointStatus.PENDING_VALIDATION if wanted else CheckpointStatus.COMMITTED
        self.checkpoints[manifest.index] = KeptCheckpoint(
            manifest, status, time, line=self._line_of(manifest)
        )
        self.next_index = manifest.index + 1
        self.spent = self.spent.after_progress()

    def _line_of(self, manifest: Manifest) -> int:
        """An attempt that has not read the latest checkpoint starts a new line of them."""
        line = self.checkpoints[self.latest.index].line if self.latest else 0
        attempt = self.attempts[-1] if self.attempts else None
        if attempt is None or attempt.number != manifest.row.attempt or attempt.has_saved:
            return line
        attempt.has_saved = True
        return manifest.index if self.latest and attempt.checkpoint is None else line

    def _settle(self, record: r.ValidationEnded, time: float) -> None:
        kept = self.checkpoints[record.index]
        kept.status, kept.validated = record.status, record.metrics
        started_at = self.validating.pop(record.index, None)
        if not kept.is_pending:
            row = replace(kept.manifest.row, metrics=kept.metrics)
            took_s = None if started_at is None else max(0.0, time - started_at)
            name, returned = kept.manifest.name, numeric_names(record.metrics)
            self.validations.append(
                Validation(name, kept.status, row, record.fault, took_s, returned)
            )


Histories = dict[str, History]
"""All the runs of one journal, by `Entry.run`."""


def fold(histories: Histories, entry: r.Entry) -> None:
    if entry.run not in histories and isinstance(entry.record, r.Opened):
        histories[entry.run] = History(entry.record.spec, entry.time)
    elif entry.run == r.ROOT and isinstance(entry.record, r.Opened):
        # A busy sweep has no records of its own. Its trials' show how long its controller lived.
        histories[r.ROOT].attend_until(max(run.updated_at for run in histories.values()))
    histories[entry.run].apply(entry.record, entry.time)


def trials_of(histories: Histories) -> Histories:
    return {name: run for name, run in histories.items() if isinstance(run.spec, TrialSpec)}


def jobs_of(histories: Histories) -> Histories:
    """The batch jobs that hold, or held, the nodes of a training run or a sweep."""
    return {name: run for name, run in histories.items() if holds_nodes(histories, name)}


def live_jobs(histories: Histories) -> Histories:
    """Those of them that may still be in the queue."""
    return {name: job for name, job in jobs_of(histories).items() if not job.is_terminal}


def has_results(histories: Histories) -> bool:
    """Whether the run or one of its trials has a checkpoint, or has done its work."""
    own = (run for name, run in histories.items() if not holds_nodes(histories, name))
    return any(run.checkpoints or run.success for run in own)


def is_blameless(trial: History) -> bool:
    """Whether it has failed for good through no fault of its own, and so deserves another try."""
    attempt, outcome = trial.last_failed, trial.outcome
    if not (attempt and attempt.failure and outcome):
        return False
    return outcome.status == attempt.failure.cause.exit and attempt.failure.cause.is_external


def holds_nodes(histories: Histories, run: str) -> bool:
    return run != r.ROOT and isinstance(histories[run].spec, JobSpec)


def may_have_run(history: History) -> bool:
    """Of a batch job. A short one may be gone before its files show that it started."""
    return history.success is not None or any(
        a.job.started_at or not (a.failure and a.failure.cause.kind is Kind.REFUSED)
        for a in history.attempts
        if a.job and a.job.id
    )


def opening(history: History | None, spec: Spec, *, new_code: bool = False) -> r.Opened:
    """The record with which a controller starts a run, or carries it on."""
    if history is None or history.state is State.FINISHED or isinstance(spec, SweepSpec):
        return r.Opened(spec)
    if isinstance(spec, JobSpec) and not history.is_terminal:
        return r.Opened(spec, history.spent, history.outcome)  # A cancel may have gone out.
    if history.success is not None:
        return r.Opened(spec, outcome=history.success)
    if history.is_terminal or new_code:
        return r.Opened(spec)
    # Only the controller was lost, which changes neither the budget nor a failure's verdict.
    failed = history.outcome is not None and history.outcome.status != Exit.ABORTED
    return r.Opened(spec, history.spent, history.outcome if failed else None)


def opening_changed(history: History, spec: Spec) -> r.Opened:
    """For another experiment. With no checkpoint to go on from, it owes nothing to the last."""
    is_sweep = isinstance(spec, SweepSpec)
    return r.Opened(spec, from_scratch=not (is_sweep or history.checkpoints))


def revalidating(
    openings: Iterable[tuple[str, r.Opened]], histories: Histories
) -> Iterator[tuple[str, r.Opened]]:
    """With new code, failed validations are redone, unless a live job would tell of them again."""
    is_adopting = bool(live_jobs(histories))
    for run, opened in openings:
        has_failed = run in histories and bool(histories[run].failed_checkpoints)
        yield run, replace(opened, revalidate=has_failed and not is_adopting)
