"""The run machine: placement, validation, retention and the ending of one training run.

While a group is alive, its own machine decides about restarts and this one only records them.
This one decides, by the same policy, when the group's agent is lost along with its workers.
"""

import math
from collections import Counter, deque
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core import records as r
from runward._core import retry
from runward._core.checkpoints import CheckpointStatus, surplus
from runward._core.exit_codes import Exit
from runward._core.faults import Failure, Fault, Kind
from runward._core.history import History
from runward._core.machine import Machine
from runward._core.metrics import kinds, number
from runward._core.spec import TrainSpec
from runward._core.states import State
from runward._core.words import duration


class RunMachine(Machine):
    def __init__(self, history: History, spec: TrainSpec, random: Random) -> None:
        super().__init__(history)
        self._spec, self._random = spec, random
        self._group_alive = False
        self._heard = 0
        self._has_pruned = False
        self._start_failures = 0
        self._wake_at = math.inf
        """The end of a backoff, or of the time that workers have to save."""
        self._queued: deque[int] = deque()
        self._validating: set[int] = set()
        self._tries: Counter[int] = Counter()
        self._askers: dict[int, float] = {}
        """Ranks that wait for validations to settle, and until when."""

    def _react(self, event: e.Event) -> None:
        match event:
            case e.FromGroup(number, news) if number > self._heard and self._group_alive:
                self._heard = number
                self._hear(news)
            case e.Surveyed(found):
                self._recover(found)
                return  # A trial whose sweep was opened only to be aborted must start nothing.
            case e.Admitted() if self.history.state is State.INITIALIZING:
                self._carry_on()
            case e.GroupLost(fault, found) if self._group_alive:
                self._lose_group(fault, found)
            case e.ValidationGone(index) if index in self._validating:
                self._end_validation(event)
            case e.Tick() if self._now >= self._wake_at:
                self._carry_on()
            case e.AbortRequested(reason, force):
                self._conclude(Exit.ABORTED.because(reason), overrule=True)
                self._shut_down(force=force)
            case e.Signalled(signal, fatal):
                self._warn(signal, fatal)
            case e.PauseRequested() | e.ResumeRequested() if self.history.outcome is None:
                self._pause(isinstance(event, e.PauseRequested))
            case e.StopRequested(reason) if self.history.outcome is None:
                if self.history.attempts:
                    self._conclude(Exit.SUCCESS.because(f"stopped early: {reason}"))
                else:
                    self._conclude(Exit.ABORTED.because(f"never started: {reason}"))
                self._shut_down()
            case e.Judged() | e.StopRequested() if self._group_alive:
                if self.history.state is not State.SHUTTING_DOWN:
                    self._do(i.Proceed())
            case e.CodeFailed(fault):
                self._fail_outright(fault)
                self._shut_down()
        self._start_validations()
        self._answer_askers()

    def _is_settled(self) -> bool:
        drained = self.history.is_aborting or not self._queued
        return drained and not self._group_alive and not self._validating

    def _next_deadline(self) -> float:
        return min([self._wake_at, *self._askers.values()])

    # Placement and endings.

    def _carry_on(self) -> None:
        """Take the next step, now that there is nothing to wait for."""
        history, self._wake_at = self.history, math.inf
        if history.outcome is not None:
            self._shut_down()
        elif history.pause_wanted:
            if history.state is State.INITIALIZING:
                self._move(State.SCHEDULING)
            self._move(State.PAUSED, "paused on request")
        else:
            self._move(State.SCHEDULING)
            self._group_alive, self._heard = True, 0
            self._do(
                i.StartGroup(
                    self._spec,
                    history.next_attempt,
                    history.spent,
                    history.latest,
                    history.next_index,
                )
            )

    def _shut_down(self, *, force: bool = False) -> None:
        self._move(State.SHUTTING_DOWN)
        self._wake_at = math.inf
        grace_s = 0.0 if force else self._spec.backend.grace_period_s
        if self._group_alive:
            self._do(i.StopGroup(grace_s))
        elif self.history.open_attempt:  # Opened by `_fail_outright`, and no group took it up.
            self._record(r.AttemptEnded())
        if self.history.is_aborting:
            for index in sorted(self._validating):
                self._do(i.CancelValidation(index, grace_s))

    def _warn(self, signal: str, fatal: bool) -> None:
        can_save = self.history.state in (State.RUNNING, State.PREEMPTING)
        if can_save:
            self._do(i.WarnGroup(signal))
        if not fatal or self.history.is_aborting:
            return
        self._conclude(Exit.ABORTED.because(f"the controller got {signal}"), overrule=True)
        if can_save:
            self._move(State.PREEMPTING, signal)
            self._do(i.HoldRestarts(True))
            self._wake_at = self._now + self._spec.backend.grace_period_s
        else:
            self._shut_down()

    def _pause(self, wanted: bool) -> None:
        self._want_pause(wanted)
        if self._group_alive:
            self._do(i.HoldRestarts(wanted))
        elif self.history.state is not State.INITIALIZING:
            if wanted and self.history.state is State.PAUSED:
                return
            self._start_failures = 0
            self._carry_on()

    def _reschedule(self, error: str) -> None:
        self._start_failures += 1
        if retry.PLACEMENT_BACKOFF.is_spent(self._start_failures):
            self._move(State.RESCHEDULING, error)
            self._move(State.PAUSED, f"could not start in {self._start_failures} tries: {error}")
        else:
            delay_s = retry.PLACEMENT_BACKOFF.delay_s(self._start_failures, self._random)
            self._move(State.RESCHEDULING, f"{error}; trying again in {duration(delay_s)}")
            self._wake_at = self._now + delay_s

    # The group.

    def _hear(self, news: e.GroupNews) -> None:
        undecided = self.history.outcome is None
        match news:
            case r.AttemptStarted(attempt) if attempt >= self.history.next_attempt:
                self._record(news)
                if undecided:
                    self._move(State.SCHEDULING)
            case r.WorkersReady():
                self._record(news)
                self._start_failures = 0
                if undecided:
                    self._move(State.RUNNING)
            case r.CheckpointCommitted():
                self._keep(news)
                self._prune()
            case r.AttemptFailed() if undecided:
                self._fail(news)
            case r.AttemptEnded(returned=returned):
                self._record(news)
                self._askers.clear()
                if returned and undecided:
                    self._conclude(Exit.SUCCESS.because("all workers returned"))
                    self._move(State.SHUTTING_DOWN)
            case r.Noted():
                self._record(news)
            case e.Preempting(signal) if undecided:
                self._move(State.PREEMPTING, signal)
            case e.CheckpointsWanted(rank, validated, timeout_s):
                wait_s = (math.inf if timeout_s is None else timeout_s) if validated else 0.0
                self._askers[rank] = self._now + wait_s
            case e.GroupEnded(start_error):
                self._group_alive = False
                if start_error and undecided and not self.history.pause_wanted:
                    self._reschedule(start_error)
                else:
                    self._carry_on()

    def _fail(self, failed: r.AttemptFailed) -> None:
        self._record(failed)
        if failed.decision.restarts:
            self._move(State.RESTARTING)
        else:
            self._conclude(failed.failure.cause.exit.because(failed.failure.headline))
            self._move(State.SHUTTING_DOWN)

    def _lose_group(self, fault: Fault, found: e.Found) -> None:
        history, self._group_alive = self.history, False
        self._askers.clear()
        attempt = history.open_attempt
        self._catch_up(found)
        if history.outcome is not None or history.state is State.RESTARTING:
            self._carry_on()
        elif attempt is None:
            self._reschedule(fault.headline)
        else:
            if history.state is State.PREEMPTING:
                fault = replace(fault, kind=Kind.PREEMPTED, exit=Exit.PREEMPTED)
            spent, lasted_s = history.spent, self._now - history.attempts[-1].started_at
            if history.latest is None and lasted_s >= retry.PROGRESS_S:
                spent = spent.after_progress()
            decision = retry.decide(self._spec.retry, spent, fault, self._random)
            self._fail(r.AttemptFailed(Failure((fault,)), decision))
            self._wake_at = self._now + decision.delay_s if decision.restarts else math.inf

    def _recover(self, found: e.Found) -> None:
        on_disk = {manifest.index for manifest in found.manifests}
        for index in sorted(self.history.checkpoints.keys() - on_disk):
            name = self.history.checkpoints[index].manifest.name
            self._record(r.Noted(f"{name} is gone from the run's folder"))
            self._record(r.CheckpointDropped(index))
        self._queued.extend(manifest.index for manifest in self.history.pending)
        self._catch_up(found)

    def _catch_up(self, found: e.Found) -> None:
        """Record what a dead agent did and never told, and close its attempt."""
        history = self.history
        for manifest in sorted(found.manifests, key=lambda manifest: manifest.index):
            if manifest.index >= history.next_index:
                self._keep(r.CheckpointCommitted(manifest))
            elif manifest.index not in history.checkpoints:
                self._do(i.DeleteCheckpoint(manifest))
        self._prune()
        last = found.last
        if last is not None and last.attempt >= history.next_attempt:
            if history.open_attempt:
                self._record(r.AttemptEnded())
            self._record(r.AttemptStarted(last.attempt))
        if attempt := history.open_attempt:
            self._record(r.AttemptEnded(last if last and last.attempt == attempt.number else None))

    # Checkpoints and their validation.

    def _keep(self, committed: r.CheckpointCommitted) -> None:
        self._record(committed)
        if committed.manifest.validation is not None:
            self._queued.append(committed.manifest.index)

    def _prune(self) -> None:
        checkpoints, retention = self.history.checkpoints.values(), self._spec.retention
        for kept in surplus(checkpoints, retention):
            if retention.objective and not self._has_pruned:
                self._has_pruned = True
                self._check_scored(retention.objective.metric)
            self._record(r.CheckpointDropped(kept.manifest.index))
            self._do(i.DeleteCheckpoint(kept.manifest))

    def _check_scored(self, metric: str) -> None:
        """A mistyped name would otherwise show only after the best checkpoints were gone."""
        known = [kept.metrics for kept in self.history.checkpoints.values()]
        if not self.history.pending and all(number(found, metric) is None for found in known):
            has = kinds(known[-1]) or "none"
            warning = f"no checkpoint has a number for {metric!r}, so the newest are kept"
            self._record(r.Noted(f"{warning}; the last has {has}"))

    def _start_validations(self) -> None:
        if self.history.is_aborting or self.history.state is State.INITIALIZING:
            return
        validation = self._spec.validation
        while self._queued and validation is None:  # The code was changed since they were asked.
            status, fault = CheckpointStatus.VALIDATION_FAILED, _NO_VALIDATION
            self._record(r.ValidationEnded(self._queued.popleft(), status, fault=fault))
            self._prune()
        while self._queued and validation and len(self._validating) < validation.max_in_flight:
            index = self._queued.popleft()
            self._validating.add(index)
            self._tries[index] += 1
            self._record(r.ValidationStarted(index))
            self._do(i.StartValidation(self._spec, self.history.checkpoints[index].manifest))

    def _end_validation(self, gone: e.ValidationGone) -> None:
        self._validating.remove(gone.index)
        if gone.metrics is not None:
            status = CheckpointStatus.VALIDATED
        elif gone.timed_out:
            status = CheckpointStatus.VALIDATION_TIMEOUT
        elif gone.fault and not retry.validates_again(gone.fault, self._tries[gone.index]):
            status = CheckpointStatus.VALIDATION_FAILED
        else:
            status = CheckpointStatus.PENDING_VALIDATION
            self._queued.appendleft(gone.index)
        self._record(r.ValidationEnded(gone.index, status, gone.metrics or {}, gone.fault))
        self._prune()

    def _answer_askers(self) -> None:
        settled = not self._queued and not self._validating
        for rank, until in list(self._askers.items()):
            if settled or self._now >= until:
                del self._askers[rank]
                self._do(i.ListCheckpoints(rank, tuple(self.history.checkpoints.values())))


_NO_VALIDATION = Fault(Kind.USER, Exit.EXCEPTION, "can't run: the run has no validation_config now")
