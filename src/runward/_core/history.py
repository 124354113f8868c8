"""A run as its records describe it. Controllers and readers fold records the same way."""

from typing import Any, assert_never

import msgspec
from msgspec.structs import replace

from runward._core.turns import Turns
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus, KeptCheckpoint, Manifest
from runward._model.data import Data
from runward._model.exit_codes import Exit, Outcome
from runward._model.faults import Failure, Fault, Kind
from runward._model.jobs import Submission
from runward._model.reasons import Text, Why, is_for
from runward._model.reports import Row
from runward._model.retry import Decision, Spent
from runward._model.spec import MapSpec, Spec, invocation_id, is_same_work, items_of, with_start
from runward._model.states import HIDDEN, TERMINAL, State
from runward._model.tasks import TaskCounts, TaskFailure
from runward._model.timing import Timing
from runward._values.metrics import numeric_names

MAX_WARNINGS = 20
CATCHING_UP_S = 120.0
"""How long a new controller may take to find that a job has gone."""
ALL_RETURNED = Outcome.of(Exit.SUCCESS, Why.ALL_RETURNED())


class Attempt(msgspec.Struct, omit_defaults=True):
    number: int
    started_at: float
    checkpoint: str | None = None
    """The checkpoint that the attempt read, and so continued from."""
    workers: tuple[r.Worker, ...] = ()
    job: Submission | None = None
    allocation: str | None = None
    failure: Failure | None = None
    decision: Decision | None = None
    ended_at: float | None = None
    returned: bool = False
    has_saved: bool = False
    saved_to_stop: bool = False
    ran_with: Spec | None = None
    """The run's spec at the time, if it has since been given another config or other arguments."""
    wanted_at: float = 0.0
    """Since when the run had waited for the attempt."""
    ready_at: float | None = None
    saved_at: float | None = None
    """When it made the last checkpoint that a run can go on from."""
    warned_at: float | None = None
    failed_at: float | None = None
    blocked_s: float = 0.0
    """Rank 0's time inside `report()`, once the attempt has ended."""
    timing: Timing | None = None
    was_lost: bool = False
    size: int = 0
    guests: dict[str, int] = {}
    """These two are as in `AttemptStarted`."""
    keeps_size: bool = False
    """Its code has not shown that it can be restarted, so no further nodes are of use."""
    resized: Text = ""
    """Why it was stopped for a group of another size, if it was."""
    unseen: tuple[float, float | None] | None = None
    """The last time for which no controller saw it run. That has no end while it lasts."""
    invocation: str = ""
    """The key to the root's spec that it ran with: see `History.spec_at`."""
    nodes: dict[str, r.NodeDescribed] = {}

    @property
    def leads_to_restart(self) -> bool:
        return bool(self.resized or (self.decision and self.decision.restarts))

    def last_sign(self, row: Row | None = None) -> float:
        """The latest time at which it is known to have been alive, given the run's last report."""
        reported_at = row.time if row and row.attempt == self.number else 0.0
        timed_at = self.started_at + (self.timing.age_s if self.timing else 0.0)
        unseen_at = self.unseen[0] if self.unseen else 0.0
        return max(timed_at, self.ready_at or 0.0, self.saved_at or 0.0, reported_at, unseen_at)

    def went_unseen(self, noticed_at: float) -> bool:
        """Whether an end that was noticed at this time may have come long before."""
        return bool(self.unseen and noticed_at - (self.unseen[1] or noticed_at) < CATCHING_UP_S)


class Validation(Data, frozen=True):
    """A validation that has settled. It is remembered even if its checkpoint is deleted."""

    checkpoint: str
    status: CheckpointStatus
    row: Row
    """The checkpoint's report, with the validation's metrics joined to it."""
    fault: Fault | None = None
    duration_s: float | None = None
    """How long its last try took. None if it never started."""
    returned: tuple[str, ...] = ()
    """The names of the numbers that the validation itself gave."""


class History(msgspec.Struct, omit_defaults=True):
    """One run's records, folded."""

    spec: Spec
    created_at: float
    parent: str | None = None
    role: r.Role | None = None
    updated_at: float = 0.0
    wanted_at: float = 0.0
    """When it last ceased to be paused, ended or left alone."""
    state: State = State.INITIALIZING
    status: State = State.INITIALIZING
    """The last state that wasn't hidden."""
    reason: Text = ""
    waiting: Text = ""
    pause_wanted: bool = False
    outcome: Outcome | None = None
    success: Outcome | None = None
    """Set once the work itself is done, even if an abort then cuts validations short."""
    spent: Spent = Spent()
    attended_s: float = 0.0
    """The time spent under a controller and not paused."""
    state_s: dict[State, float] = {}
    """The time in each state, under a controller. Not kept for trials, of which there are many."""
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
    warnings: list[Text] = []
    turns: Turns | None = None
    """Only a trial that a scheduler has paused has any."""
    size_wanted: int = 0
    """The number of workers that a person last asked for. With 0, the most are wanted."""
    has_begun: bool = False
    """It is past waiting for other runs, until it gets others, or ends and gets a new spec."""
    generation: int = 0
    """How often a person has started or resumed it. A map forgets its failures each time."""
    tasks: TaskCounts | None = None
    task_failures: list[TaskFailure] = []
    """The first of each kind."""
    earlier_specs: dict[str, Spec] = {}
    """A root's, by their invocations."""
    starts_over: int = 0
    """How many of its openings have said so."""

    @property
    def is_terminal(self) -> bool:
        return self.state in TERMINAL

    @property
    def is_aborting(self) -> bool:
        return self.outcome is not None and self.outcome.status == Exit.ABORTED

    @property
    def awaits_runs(self) -> bool:
        return bool(self.spec.awaits) and not (self.has_begun or self.outcome)

    @property
    def stopped_early(self) -> bool:
        if self.state is not State.FINISHED or any(a.returned for a in self.attempts):
            return False
        return not (self.outcome and is_for(self.outcome.message, Why.REACHED_LIMIT))

    @property
    def awaits_turn(self) -> bool:
        """Whether a scheduler has paused the trial. Its workers may still be saving."""
        return self.turns is not None and self.turns.is_waiting and self.outcome is None

    @property
    def is_between_turns(self) -> bool:
        """Whether a scheduler has paused the trial, and nothing of it is alive or pending."""
        return self.state is State.PAUSED and is_for(self.reason, Why.AWAITS_TURN)

    @property
    def clone(self) -> r.CloneStarted | None:
        """The trial's last cloning. Only what has come since says how good the trial is."""
        return self.turns.clones[-1] if self.turns and self.turns.clones else None

    @property
    def first_scored_attempt(self) -> int:
        return self.clone.attempt if self.clone else self.first_attempt

    @property
    def first_spec(self) -> Spec:
        """What the run was given, before any cloning."""
        return (self.clone and self.attempts[0].ran_with) or self.spec

    @property
    def next_spec(self) -> Spec:
        """What the next attempt runs with."""
        return (
            self.clone.mutated if self.clone and self.turns and self.turns.is_untried else self.spec
        )

    @property
    def can_resume(self) -> bool:
        """Whether its code has shown that a restart would go on from where it was."""
        return self.reads_checkpoints or self.handles_warnings

    @property
    def final_outcome(self) -> Outcome | None:
        return self.outcome if self.is_terminal else None

    @property
    def latest(self) -> Manifest | None:
        """The checkpoint that the run would go on from."""
        manifests = (kept.manifest for kept in reversed(self.checkpoints.values()))
        return next((manifest for manifest in manifests if manifest.is_resumable), None)

    @property
    def newest(self) -> Manifest | None:
        return next((kept.manifest for kept in reversed(self.checkpoints.values())), None)

    @property
    def reported(self) -> list[KeptCheckpoint]:
        return [kept for kept in self.checkpoints.values() if not kept.manifest.is_automatic]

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
        attempt, code = self.last_failed, self.final_outcome
        if attempt and attempt.failure and code and code.status == attempt.failure.cause.exit:
            return attempt.failure
        return None

    @property
    def is_blameless(self) -> bool:
        """Whether the run has failed through no fault of its own, and so deserves another try."""
        attempt, outcome = self.last_failed, self.outcome
        if not (attempt and attempt.failure and outcome):
            return False
        return outcome.status == attempt.failure.cause.exit and attempt.failure.cause.is_external

    @property
    def job(self) -> Submission | None:
        """The batch job of the last attempt."""
        return self.attempts[-1].job if self.attempts else None

    @property
    def job_may_have_run(self) -> bool:
        """A short batch job may be gone before its files show that it started."""
        return self.success is not None or any(
            a.job.started_at or not (a.failure and a.failure.cause.kind is Kind.REFUSED)
            for a in self.attempts
            if a.job and a.job.id
        )

    def spec_at(self, invocation: str) -> Spec | None:
        is_current = invocation == invocation_id(self.spec)
        return self.spec if is_current else self.earlier_specs.get(invocation)

    def waits_since(self, now: float) -> float:
        """Since when the next attempt has been due. It may begin before a controller is there."""
        before = (self.attempts[-1].ended_at if self.attempts else None) or self.created_at
        return max(before, self.wanted_at) if self.wanted_at <= now else before

    def attend_until(self, time: float) -> None:
        if (passed_s := time - self.updated_at) > 0:
            if self.state is not State.PAUSED:
                self.attended_s += passed_s
            if self.role is not r.Role.TRIAL:
                self.state_s[self.state] = self.state_s.get(self.state, 0.0) + passed_s

    def apply(self, record: r.Record, time: float) -> None:
        if not isinstance(record, r.Opened):
            self.attend_until(time)
        if isinstance(record, r.Opened | r.Moved):
            self._note_times(record, time)
        self.updated_at = time
        match record:
            case r.Opened():
                self._open(record)
            case r.Moved(state, reason):
                self.state, self.reason = state, reason
                self.has_begun |= self.parent is None and not self.spec.awaits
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
                if is_for(warning, Why.RESIZE_WAITS) and self.attempts[-1].size:
                    self.attempts[-1].keeps_size = True
            case r.WaitEnded(is_met, start):
                self.state, self.reason, self.waiting = State.INITIALIZING, "", ""
                self.has_begun, self.wanted_at = is_met, time
                self.spec = with_start(self.spec, start) if start else self.spec
            case r.Waiting(reason):
                self.waiting = reason
            case r.AttemptStarted(number, checkpoint, at, allocation):
                self._change_spec(self.next_spec)
                attempt = Attempt(number, at or time, checkpoint, allocation=allocation)
                attempt.size, attempt.guests = record.size, record.guests
                attempt.invocation = record.invocation
                attempt.wanted_at = min(self.waits_since(attempt.started_at), attempt.started_at)
                self.attempts.append(attempt)
                self.reads_checkpoints |= checkpoint is not None
            case r.CheckpointRead(checkpoint):
                self.attempts[-1].checkpoint, self.reads_checkpoints = checkpoint, True
                self.attempts[-1].keeps_size = False
            case r.WarningHandled():
                self.handles_warnings = True
            case r.NodeDescribed(host):
                self.attempts[-1].nodes[host] = record
            case r.WorkersReady(workers, at):
                self.attempts[-1].workers, self.attempts[-1].ready_at = workers, at or time
            case r.Timed(timing):
                self.attempts[-1].timing = timing
            case r.JobChanged(job):
                self.attempts[-1].job = job
            case r.Delayed(reason):
                self.reason = reason
            case r.AttemptFailed(failure, decision):
                self.attempts[-1].failure, self.attempts[-1].decision = failure, decision
                self.attempts[-1].failed_at, self.spent = time, decision.spent
            case r.SizeWanted(size):
                self.size_wanted, self.spent = size, self.spent.forgiving()
            case r.Resizing(reason, slow_node):
                self.attempts[-1].resized, self.spent = reason, self.spent.avoiding(slow_node)
            case r.AttemptEnded():
                self._end_attempt(record, time)
            case r.CheckpointCommitted(manifest):
                self._keep(manifest, time)
                if self.turns and self.turns.cloning:
                    self._become_clone(self.turns, self.turns.cloning)
            case r.CheckpointDropped(index):
                del self.checkpoints[index]
            case r.ValidationStarted(index):
                self.validating[index] = time
            case r.ValidationEnded():
                self._settle(record, time)
            case r.TurnEnded():
                self._turns.end(record)
                if self.validations and not self.validations[-1].fault:  # It may have been quick.
                    self._turns.note_validated(self.validations[-1].row)
            case r.TurnGiven():
                self._turns.give(record, self.latest.index if self.latest else None)
            case r.CloneStarted():
                self._turns.cloning = record
            case r.TasksCounted(counts):
                self.tasks = counts
            case r.TaskFailed(failure):
                self.task_failures = [*self.task_failures, failure]
            case r.CloneAbandoned():
                self._turns.cloning = None
            case _:
                assert_never(record)

    def _note_times(self, record: r.Opened | r.Moved, time: float) -> None:
        is_opened, attempt = isinstance(record, r.Opened), self.open_attempt
        if self.state is State.PAUSED or (isinstance(record, r.Opened) and not record.is_handover):
            self.wanted_at = time
        state = State.INITIALIZING if isinstance(record, r.Opened) else record.state
        if attempt is None:
            return
        if state is State.PREEMPTING:
            attempt.warned_at = attempt.warned_at or time
        if attempt.unseen and attempt.unseen[1] is None:
            attempt.unseen = attempt.unseen[0], time if state is State.RUNNING else None
        elif is_opened or (attempt.ready_at and state is State.SCHEDULING):  # Or it is requeued.
            attempt.unseen = self.updated_at if is_opened else time, None

    @property
    def _turns(self) -> Turns:
        self.turns = self.turns or Turns()
        return self.turns

    def _change_spec(self, spec: Spec) -> None:
        old, new = ((each.config, each.command, items_of(each)) for each in (self.spec, spec))
        if old != new:
            for attempt in self.attempts:
                attempt.ran_with = attempt.ran_with or self.spec
        self.spec = spec

    def _become_clone(self, turns: Turns, clone: r.CloneStarted) -> None:
        turns.cloning, turns.clones, turns.is_untried = None, (*turns.clones, clone), True
        self._change_spec(clone.inherited)
        self.last, self.validations = replace(clone.turn.row, attempt=clone.attempt - 1), []

    def _open(self, record: r.Opened) -> None:
        if isinstance(record.spec, MapSpec) and not (record.is_handover or record.outcome):
            self.generation, self.task_failures = self.generation + 1, []
        is_redone = self.is_terminal and not is_same_work(self.spec, record.spec)
        if is_redone or self.spec.awaits != record.spec.awaits or record.spec.untaken_start:
            self.has_begun = False
        if (earlier := invocation_id(self.spec)) != invocation_id(record.spec):
            self.earlier_specs[earlier] = self.spec
        old, new = self.spec.training, record.spec.training
        if record.from_scratch or not (old and new and old.sizes == new.sizes):
            self.size_wanted = 0
        if self.turns and record.spec != self.spec:  # The user's change replaces a mutation.
            self.turns.is_untried = False
        self._change_spec(record.spec)
        self.spent, self.outcome = record.spent, record.outcome
        self.state = self.status = State.INITIALIZING
        self.reason, self.waiting = "", ""
        if not record.is_handover:
            self.pause_wanted, self.warnings = False, []
        self.validating = {}
        self.starts_over += record.starts_over
        if record.outcome is None:
            self.success = None
        if record.from_scratch:
            self.checkpoints, self.validations, self.last, self.turns = {}, [], None, None
            self.first_attempt, self.value, self.value_file = self.next_attempt, None, None
            self.reads_checkpoints = self.handles_warnings = False
        if record.revalidate:
            failed = {kept.manifest.name: kept for kept in self.failed_checkpoints}
            self.validations = [done for done in self.validations if done.checkpoint not in failed]
            for kept in failed.values():
                kept.status = CheckpointStatus.PENDING_VALIDATION

    def _end_attempt(self, record: r.AttemptEnded, time: float) -> None:
        attempt, last = self.attempts[-1], record.last
        attempt.ended_at, attempt.returned = record.at or time, record.returned
        if record.was_lost and attempt.went_unseen(attempt.ended_at):
            attempt.ended_at = min(attempt.last_sign(last), attempt.ended_at)
        attempt.saved_to_stop, attempt.was_lost = record.saved_to_stop, record.was_lost
        attempt.blocked_s = last.blocked_s if last else 0.0
        if self.turns and self.turns.is_untried and self.clone:
            self.turns.is_untried = last is None or last.report <= self.clone.turn.row.report
            self._change_spec(self.clone.inherited if self.turns.is_untried else self.spec)
        # An attempt that reported and returned nothing leaves the earlier results as they are.
        if last or record.value is not None or record.value_file:
            self.last, self.value, self.value_file = (
                last or self.last,
                record.value,
                record.value_file,
            )
        if record.returned and self.outcome is None:  # A crash may come before `Concluded`.
            self.success = ALL_RETURNED

    def _keep(self, manifest: Manifest, time: float) -> None:
        wanted = manifest.validation is not None
        status = CheckpointStatus.PENDING_VALIDATION if wanted else CheckpointStatus.COMMITTED
        if (before := self.latest) and before.is_fallback_for(manifest):
            for index, kept in self.checkpoints.items():
                kept.is_fallback = index == before.index
        clones = len(self.turns.clones) + bool(self.turns.cloning) if self.turns else 0
        self.checkpoints[manifest.index] = KeptCheckpoint(
            manifest, status, time, line=self._line_of(manifest), generation=clones
        )
        self.next_index = manifest.index + 1
        maker = self.attempts[-1] if self.attempts else None
        if maker and maker.number == manifest.row.attempt and manifest.is_resumable:
            maker.saved_at = manifest.row.time
        self.spent = self.spent.after_progress()

    def _line_of(self, manifest: Manifest) -> int:
        """An attempt that has not read the latest checkpoint starts a new line of them."""
        line = self.checkpoints[self.newest.index].line if self.newest else 0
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
            if self.turns and not record.fault:
                self.turns.note_validated(row)
