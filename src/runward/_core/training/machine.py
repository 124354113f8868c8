"""The run machine: the placement and the ending of one training run.

While a group is alive, its own machine decides about restarts and this one only records them.
This one decides, by the same policy, when the group's agent is lost along with its workers.

A group in a batch job outlives its controller, and the next one hears all its news again. So news
is recorded only if the history lacks it, and is acted on only if it is about the last attempt.
"""

import math
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core import retry
from runward._core.history import ALL_RETURNED, Attempt, History
from runward._core.training.validation import Asker, Keeping
from runward._model import records as r
from runward._model.exit_codes import Exit, ExitCode
from runward._model.faults import Failure, Fault, Kind
from runward._model.spec import TrainSpec
from runward._model.states import State
from runward._values.words import duration

LATE_S = 2.0
"""News that is older than this is recorded with its own time."""

PROBE_S = 30.0
"""How often a run that is paused for its storage asks whether that is back."""


class TrainingMachine(Keeping):
    def __init__(self, history: History, spec: TrainSpec, random: Random) -> None:
        super().__init__(history, spec)
        self._random = random
        self._group_alive = False
        self._heard = 0
        self._hearing = 0
        """The attempt that the group is telling of."""
        self._to_judge = 0
        self._start_failures = 0
        self._wake_at = math.inf
        """The end of a backoff, or of the time that workers have to save."""
        self._probe_at, self._is_probing = math.inf, False

    def _react(self, event: e.Event) -> None:
        match event:
            case e.FromGroup(number, news, at) if number > self._heard and self._group_alive:
                self._heard = number
                self._hear(news, at if at and at < self._now - LATE_S else None)
            case e.Surveyed(found, has_group, validating):
                self._take_stock(found, validating)
                self._group_alive = has_group
                self._finish_deleting(found) if has_group else self._catch_up(found)
                return  # A trial whose sweep was opened only to be aborted must start nothing.
            case e.Admitted() if self.history.state is State.INITIALIZING:
                self._carry_on()
            case e.GroupLost(fault, found) if self._group_alive:
                self._lose_group(fault, found)
            case e.Requeued() if self._group_alive and self.history.outcome is None:
                if self.history.state is not State.PAUSED:
                    self._move(State.SCHEDULING)
            case e.Awaiting(reason, stalled) if self._group_alive:
                if stalled and self.history.state is State.SCHEDULING:
                    self._move(State.PAUSED, reason)
                elif not stalled and self.history.state is State.PAUSED:
                    self._move(State.SCHEDULING)
            case e.ValidationGone(index) if index in self._validating:
                self._end_validation(event)
            case e.Tick() if self._now >= self._wake_at:
                self._carry_on()
            case e.Tick() if self._now >= self._probe_at:
                self._probe_at, self._is_probing = math.inf, True
                self._do(i.ProbeStorage())
            case e.CheckpointsChecked(gone):
                self._take_check(gone)
            case e.StorageProbed(is_back):
                self._is_probing = False
                if is_back and self._is_out_of_storage:
                    self._outage = ""
                    self._carry_on()
            case e.AbortRequested(reason, force):
                self._conclude(Exit.ABORTED.because(reason), overrule=True)
                self._shut_down(force=force)
            case e.Signalled(signal, fatal):
                self._warn(signal, fatal)
            case e.PauseRequested() | e.ResumeRequested() if self.history.outcome is None:
                self._pause(isinstance(event, e.PauseRequested))
            case e.ResumeRequested():
                self._outage = ""
                if self.history.state is State.PAUSED:
                    self._shut_down()
            case e.StopRequested(reason) if self.history.outcome is None:
                self._conclude(self._outcome_if_stopped(reason))
                self._shut_down()
            case e.Judged() | e.StopRequested() if self._group_alive:
                if self.history.state is not State.SHUTTING_DOWN:
                    self._do(i.Proceed(self._to_judge))
            case e.FailedOutright(fault):
                self._fail_outright(fault)
                self._shut_down()
        self._start_validations()
        self._answer_askers()
        is_stuck = self._outage and not (self._group_alive or self._validating or self._is_checking)
        if is_stuck and self.history.state is State.SHUTTING_DOWN and not self._is_settled():
            self._move(State.PAUSED, self._outage)
        if not self._is_out_of_storage or self._is_probing:
            self._probe_at = math.inf
        else:
            self._probe_at = min(self._probe_at, self._now + PROBE_S)

    @property
    def _is_out_of_storage(self) -> bool:
        """That is why the run is PAUSED, and nobody has asked for it to be."""
        is_paused = self.history.state is State.PAUSED and not self._group_alive
        return bool(self._outage) and is_paused and not self.history.pause_wanted

    def _is_settled(self) -> bool:
        drained = self.history.is_aborting or not self._queued
        return drained and not (self._group_alive or self._validating or self._is_checking)

    def _next_deadline(self) -> float:
        askers = () if self._is_checking else self._askers.values()
        return min([self._wake_at, self._probe_at, *(asker.until for asker in askers)])

    # Placement and endings.

    def _carry_on(self) -> None:
        """Take the next step, now that there is nothing to wait for."""
        history, self._wake_at = self.history, math.inf
        if history.outcome is not None:
            self._shut_down()
        elif self._group_alive:  # It is adopted, and may still be holding for the last controller.
            self._move(State.SCHEDULING)
            self._do(i.HoldRestarts(history.pause_wanted))
        elif history.pause_wanted or self._outage:
            if history.state in (State.INITIALIZING, State.PREEMPTING):
                self._move(State.SCHEDULING)
            self._move(State.PAUSED, self._outage or "paused on request")
        else:
            self._move(State.SCHEDULING)
            self._group_alive, self._heard, self._hearing = True, 0, 0
            self._do(
                i.StartGroup(
                    self._spec,
                    history.next_attempt,
                    history.spent,
                    history.latest,
                    history.next_index,
                    history.can_resume,
                )
            )

    def _outcome_if_stopped(self, reason: str) -> ExitCode:
        """Only work that was under way is a success. A trial that was to be redone stays failed."""
        last = self.history.attempts[-1] if self.history.attempts else None
        if last is None:
            return Exit.ABORTED.because(f"never started: {reason}")
        if last.failure and last.decision and last.decision.gives_up:
            return last.failure.exit_code
        return Exit.SUCCESS.because(f"stopped early: {reason}")

    def _shut_down(self, *, force: bool = False) -> None:
        if self.history.state is State.PAUSED and not self.history.is_aborting:
            self._move(State.SCHEDULING)  # A hidden state would leave PAUSED showing.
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
        self._outage = self._outage if wanted else ""
        if self._group_alive:
            self._do(i.HoldRestarts(wanted))
        elif self.history.state is not State.INITIALIZING:
            if wanted and self.history.state is State.PAUSED:
                return
            self._start_failures = 0
            self._carry_on()

    def _reschedule(self, error: str) -> None:
        self._start_failures += 1
        self._move(State.SCHEDULING)
        if retry.PLACEMENT_BACKOFF.is_spent(self._start_failures):
            self._move(State.RESCHEDULING, error)
            self._move(State.PAUSED, f"could not start in {self._start_failures} tries: {error}")
        else:
            delay_s = retry.PLACEMENT_BACKOFF.delay_s(self._start_failures, self._random)
            self._move(State.RESCHEDULING, f"{error}; trying again in {duration(delay_s)}")
            self._wake_at = self._now + delay_s

    # The group.

    def _hear(self, news: e.GroupNews, at: float | None) -> None:
        history = self.history
        match news:
            case r.AttemptStarted(attempt):
                self._hearing = attempt
                if attempt >= history.next_attempt:
                    self._record(replace(news, at=at))
            case r.CheckpointCommitted(manifest) if manifest.index >= history.next_index:
                self._outage = ""
                self._keep(news)
                self._prune()
            case r.Noted(warning) if not (at and warning in history.warnings):
                self._record(news)
            case e.GroupEnded(start_error):
                self._group_alive = False
                if start_error and history.outcome is None and not history.pause_wanted:
                    self._reschedule(start_error)
                else:
                    self._carry_on()
                return
        if self._hearing and self._hearing == history.attempts[-1].number:
            self._follow_attempt(history.attempts[-1], news, at)

    def _follow_attempt(self, attempt: Attempt, news: e.GroupNews, at: float | None) -> None:
        history = self.history
        undecided = history.outcome is None
        if undecided and self.history.state in (State.INITIALIZING, State.PAUSED):
            self._move(State.SCHEDULING)
        match news:
            case r.AttemptStarted() if undecided:
                self._move(State.SCHEDULING)
            case r.WorkersReady():
                if not attempt.workers:
                    self._record(news)
                self._start_failures = 0
                if undecided:
                    self._move(State.RUNNING)
            case r.CheckpointRead(name) if (
                name != attempt.checkpoint or not history.reads_checkpoints
            ):
                self._record(news)
            case r.WarningHandled() if not history.handles_warnings:
                self._record(news)
            case r.AttemptFailed() if undecided:
                if attempt.failure is None:
                    self._record(news)
                self._act_on(news)
            case r.AttemptEnded(returned=returned):
                if attempt.ended_at is None:
                    self._record(replace(news, at=at))
                self._askers.clear()
                if returned and undecided:
                    self._conclude(ALL_RETURNED)
                    self._move(State.SHUTTING_DOWN)
                elif returned and self.history.is_aborting and self.history.success is None:
                    self._succeed_all_the_same(ALL_RETURNED)
            case e.Preempting(signal) if self.history.state is State.RUNNING:
                self._move(State.PREEMPTING, signal)
            case e.Reported(row):
                self._to_judge = row.report
            case e.CheckpointsWanted(rank, validated, timeout_s):
                wait_s = (math.inf if timeout_s is None else timeout_s) if validated else 0.0
                self._askers[rank] = Asker(self._heard, self._now + wait_s)

    def _act_on(self, failed: r.AttemptFailed) -> None:
        if failed.decision.gives_up:
            self._conclude(failed.failure.exit_code)
            self._move(State.SHUTTING_DOWN)
            return
        self._move(State.RESTARTING)
        if not failed.decision.restarts:
            self._outage = failed.failure.cause.message

    def _lose_group(self, fault: Fault | None, found: e.StoredState) -> None:
        history, self._group_alive = self.history, False
        self._askers.clear()
        attempt = history.open_attempt
        self._catch_up(found)
        is_decided = self._hearing and history.attempts[-1].decision is not None
        if fault is None or history.outcome is not None or is_decided:
            self._carry_on()
        elif attempt is None:
            self._reschedule(fault.headline)
        else:
            if history.state is State.PREEMPTING and fault.exit is Exit.WORKER_LOST:
                fault = replace(fault, kind=Kind.PREEMPTED, exit=Exit.PREEMPTED)
            elif history.state in (State.INITIALIZING, State.PAUSED):
                self._move(State.SCHEDULING)
            decision = retry.decide_for_workers(
                self._spec.retry,
                history.spent,
                fault,
                self._random,
                unsaved_s=None if history.latest else self._now - history.attempts[-1].started_at,
                is_script=self._spec.is_script,
                may_overwrite=bool(attempt.workers) and not history.can_resume,
            )
            failed = r.AttemptFailed(Failure((fault,)), decision)
            self._record(failed)
            self._act_on(failed)
            self._wake_at = math.inf if decision.gives_up else self._now + decision.delay_s

    def _catch_up(self, found: e.StoredState) -> None:
        """Record what a dead agent did and never told, and close its attempt."""
        self._adopt(found)
        history, last = self.history, found.last
        if last is not None and last.attempt >= history.next_attempt:
            if history.open_attempt:
                self._record(r.AttemptEnded())
            self._record(r.AttemptStarted(last.attempt))
        if attempt := history.open_attempt:
            self._record(r.AttemptEnded(last if last and last.attempt == attempt.number else None))
