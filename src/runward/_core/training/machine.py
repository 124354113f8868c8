"""The training machine: the placement and the ending of one training run or trial.

While a group is alive, the group machine decides about restarts and this one only records them.
This one decides, by the same policy, when the group's agent is lost along with its workers.

A group in a batch job outlives its controller, and the next one hears all its news again. So news
is recorded only if the history lacks it, and is acted on only if it is about the last attempt.
"""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core import retry
from runward._core.attempts import AttemptLog
from runward._core.history import ALL_RETURNED, Attempt, History
from runward._core.machine import Machine
from runward._core.training.retention import Retention
from runward._core.training.turns import TurnTaking
from runward._core.training.validation import ValidationQueue
from runward._core.verdicts import Pause, Stop
from runward._model import records as r
from runward._model.exit_codes import Exit, Outcome
from runward._model.faults import Fault, Kind
from runward._model.reasons import Reason, Text, Why
from runward._model.reports import Row
from runward._model.spec import TrainSpec, TrialSpec
from runward._model.states import State

LATE_S = 2.0
"""News that is older than this is recorded with its own time."""

PROBE_S = 30.0
"""How often a run that is paused for its storage asks whether that is back."""


class _Question(NamedTuple):
    """A rank's request for the list of checkpoints."""

    number: int
    until: float


class TrainingMachine(Machine):
    """Starts a run's group of workers, follows its attempts, and decides how the run ends."""

    def __init__(
        self,
        history: History,
        spec: TrainSpec,
        random: Random,
        being_cloned: Callable[[], set[int]] = set,
    ) -> None:
        super().__init__(history)
        self._spec, self._random = spec, random
        self._validations = ValidationQueue(history, spec, self._emit)
        self._retention = Retention(history, spec, self._emit, being_cloned)
        self._turns = TurnTaking(history, self._emit)
        self._group_alive = False
        self._last_news = self._news_attempt = self._report_to_judge = 0
        """The group's last news, the attempt that it is about, and the last report to be judged."""
        self._questions: dict[int, _Question] = {}
        self._start_failures = 0
        self._wake_at = math.inf
        """The end of a backoff, or of the time that workers have to save."""
        self._outage: Text = ""
        """Why the checkpoints' storage is out of reach. Meanwhile nothing starts."""
        self._probe_at, self._is_probing = math.inf, False

    def _react(self, event: e.Event) -> None:
        match event:
            case e.FromGroup(number, news, at) if number > self._last_news and self._group_alive:
                self._last_news = number
                self._hear(news, at if at and at < self._now - LATE_S else None)
            case e.Surveyed(stored, has_group, validating):
                self._retention.reconcile(stored)
                self._validations.adopt(validating)
                self._group_alive = has_group
                self._retention.finish_deleting(stored) if has_group else self._recover(
                    stored, None
                )
                return  # A trial whose sweep was opened only to be aborted must start nothing.
            case e.Admitted() if self.history.state is State.INITIALIZING or self._turns.needs_room:
                self._turns.needs_room = False
                self._carry_on()
            case e.TurnChosen(clone) if self.history.is_between_turns:
                self._turns.take_turn(clone)
                self._move(State.SCHEDULING)
                self._carry_on()
            case e.CheckpointCopied():
                self._turns.finish_copying(event)
                self._retention.check()
                self._carry_on()
            case e.GroupLost(fault, stored) if self._group_alive:
                self._lose_group(fault, stored)
            case e.Requeued() if self._group_alive and self.history.outcome is None:
                if self.history.state is not State.PAUSED:
                    self._move(State.SCHEDULING)
            case e.Awaiting(reason, stalled) if self._group_alive:
                if stalled and self.history.state is State.SCHEDULING:
                    self._move(State.PAUSED, reason)
                elif not stalled and self.history.state is State.PAUSED:
                    self._move(State.SCHEDULING)
            case e.ValidationGone(index) if index in self._validations.in_flight:
                if event.fault and event.fault.kind is Kind.OUTAGE:
                    self._outage = event.fault.message
                self._validations.end(event)
                self._retention.check()
            case e.Tick() if self._now >= self._wake_at:
                self._carry_on()
            case e.Tick() if self._now >= self._probe_at:
                self._probe_at, self._is_probing = math.inf, True
                self._emit(i.ProbeStorage())
            case e.CheckpointsChecked(gone):
                self._retention.prune(gone, self._validations.in_flight)
            case e.StorageProbed(is_back):
                self._is_probing = False
                if is_back and self._is_out_of_storage:
                    self._outage = ""
                    self._carry_on()
            case e.AbortRequested(reason, force):
                self._abort(reason)
                self._shut_down(force=force)
            case e.Signalled(signal, fatal):
                self._warn(signal, fatal)
            case e.PauseRequested() | e.ResumeRequested() if self.history.outcome is None:
                self._pause(isinstance(event, e.PauseRequested))
            case e.ResizeRequested(size) if size in self._spec.sizes:
                self._emit(r.SizeWanted(size))
                if self._group_alive:
                    self._emit(i.Resize(size, forgives=True))
            case e.ResumeRequested():
                self._outage = ""
                if self.history.state is State.PAUSED:
                    self._shut_down()
            case e.Judged(Stop(reason, is_complete=True)) if self.history.outcome is None:
                self._stop_early(Why.REACHED_LIMIT(reason))
            case e.StopRequested(reason) | e.Judged(Stop(reason)) if self.history.outcome is None:
                self._stop_early(Why.STOPPED_EARLY(reason))
            case e.Judged(_, int(attempt)) if attempt != self._news_attempt:
                pass
            case e.Judged(Pause(milestone), _, Row() as row) if self._ends_turn(milestone, row):
                self._emit(i.SaveAndStop())
            case e.Judged() | e.StopRequested() if self._group_alive:
                if self.history.state is not State.SHUTTING_DOWN:
                    self._emit(i.Proceed(self._report_to_judge, self._news_attempt))
            case e.FailedOutright(fault):
                self._fail_outright(fault)
                self._shut_down()
        self._review()

    def _review(self) -> None:
        """Do what any event may have made possible."""
        state = self.history.state
        may_start = not (self.history.is_aborting or state is State.INITIALIZING or self._outage)
        if may_start and self._validations.start_next():
            self._retention.check()
        self._answer_questions()
        is_stuck = self._outage and not (self._is_busy or self._is_settled())
        if is_stuck and state is State.SHUTTING_DOWN:
            self._move(State.PAUSED, self._outage)
        if self.history.awaits_turn and state is not State.INITIALIZING and not self._is_busy:
            self._rest()
        if not self._is_out_of_storage or self._is_probing:
            self._probe_at = math.inf
        else:
            self._probe_at = min(self._probe_at, self._now + PROBE_S)

    def _rest(self) -> None:
        """Wait for the next turn. The scheduler is asked once the validations have scored it."""
        reason = self._outage or Why.AWAITS_TURN()
        if self.history.state is not State.PAUSED or self.history.reason != reason:
            self._move(State.SCHEDULING)
            self._move(State.PAUSED, reason)

    @property
    def _is_out_of_storage(self) -> bool:
        """Whether the run is PAUSED for an outage alone, and not on request."""
        is_paused = self.history.state is State.PAUSED and not self._group_alive
        return bool(self._outage) and is_paused and not self.history.pause_wanted

    @property
    def _is_busy(self) -> bool:
        uses_store = self._retention.is_checking or self._turns.is_copying
        return bool(self._group_alive or self._validations.in_flight or uses_store)

    def _is_settled(self) -> bool:
        return not self._is_busy and (self.history.is_aborting or not self._validations.has_queued)

    def _next_deadline(self) -> float:
        questions = () if self._retention.is_checking else self._questions.values()
        return min([self._wake_at, self._probe_at, *(question.until for question in questions)])

    def _finalize_outcome(self) -> None:
        """Add the number of failed validations to a success, as lists show only the outcome."""
        outcome, failed = self.history.outcome, sum(bool(v.fault) for v in self.history.validations)
        if outcome and outcome.status == Exit.SUCCESS:
            reason = outcome.message
            if isinstance(reason, Reason) and reason.why is Why.VALIDATIONS_FAILED:
                reason = reason.cause
            reason = Why.VALIDATIONS_FAILED(reason, count=failed) if failed else reason
            if reason != outcome.message:
                self._emit(r.Concluded(Outcome.of(Exit.SUCCESS, reason)))

    def _answer_questions(self) -> None:
        queue = self._validations
        settled = not queue.in_flight and bool(self._outage or not queue.has_queued)
        for rank, question in [] if self._retention.is_checking else list(self._questions.items()):
            if settled or self._now >= question.until:
                del self._questions[rank]
                self._emit(i.ListCheckpoints(rank, tuple(self.history.reported), question.number))

    # Placement and endings.

    def _carry_on(self) -> None:
        """Take the next step, now that there is nothing to wait for."""
        history, self._wake_at = self.history, math.inf
        if not self._group_alive:
            self._turns.repeat_unsaved_turn()
        if history.outcome is not None:
            self._shut_down()
        elif self._group_alive:  # It is adopted, and may still be holding for the last controller.
            self._move(State.SCHEDULING)
            self._emit(
                i.SaveAndStop() if history.awaits_turn else i.HoldRestarts(history.pause_wanted)
            )
            if history.size_wanted:
                self._emit(i.Resize(history.size_wanted))
        elif self._turns.holds_start_back():
            if history.state is State.INITIALIZING:
                self._move(State.SCHEDULING)
        elif history.pause_wanted or self._outage:
            if history.state in (State.INITIALIZING, State.PREEMPTING):
                self._move(State.SCHEDULING)
            self._move(State.PAUSED, self._outage or Why.PAUSE_REQUESTED())
        else:
            self._move(State.SCHEDULING)
            self._group_alive, self._last_news, self._news_attempt = True, 0, 0
            if history.clone and isinstance(history.next_spec, TrialSpec):
                self._spec = self._spec.for_trial(history.next_spec)
            self._emit(AttemptLog.of(history, self._spec, self._now).next)

    def _ends_turn(self, milestone: float, row: Row) -> bool:
        is_running = self._group_alive and self.history.outcome is None
        return is_running and self._turns.end_turn(milestone, row)

    def _stop_early(self, reason: Reason) -> None:
        """That is a success only for a run that was under way."""
        last = self.history.attempts[-1] if self.history.attempts else None
        if last is None:
            self._conclude(Outcome.of(Exit.ABORTED, Why.NEVER_STARTED(reason.cause)))
        elif last.failure and last.decision and last.decision.gives_up:
            self._conclude(last.failure.outcome)
        else:
            self._conclude(Outcome.of(Exit.SUCCESS, reason))
        self._shut_down()

    def _shut_down(self, *, force: bool = False) -> None:
        if self.history.state is State.PAUSED and not self.history.is_aborting:
            self._move(State.SCHEDULING)  # A hidden state would leave PAUSED showing.
        self._move(State.SHUTTING_DOWN)
        self._wake_at = math.inf
        grace_s = 0.0 if force else self._spec.grace_s
        if self._group_alive:
            saves = self._spec.saves_on_stop and self.history.outcome == self.history.success
            self._emit(i.SaveAndStop() if saves else i.StopGroup(grace_s))
        elif self.history.open_attempt:  # Opened by `_fail_outright`, and no group took it up.
            self._emit(r.AttemptEnded())
        if self.history.is_aborting:
            self._validations.cancel(grace_s)

    def _warn(self, signal: str, fatal: bool) -> None:
        can_save = self.history.state in (State.RUNNING, State.PREEMPTING)
        if can_save:
            self._emit(i.WarnGroup(signal))
        if not fatal or self.history.is_aborting:
            return
        self._abort(Why.CONTROLLER_SIGNALLED(signal=signal))
        if can_save:
            self._move(State.PREEMPTING, signal)
            self._emit(i.HoldRestarts(True))
            self._wake_at = self._now + self._spec.grace_s
        else:
            self._shut_down()

    def _pause(self, wanted: bool) -> None:
        self._want_pause(wanted)
        self._outage = self._outage if wanted else ""
        if self._group_alive:
            self._emit(i.HoldRestarts(wanted))
        elif self.history.state is not State.INITIALIZING:
            if wanted and self.history.state is State.PAUSED:
                return
            self._start_failures = 0
            self._carry_on()

    def _reschedule(self, error: Text) -> None:
        self._start_failures += 1
        self._move(State.SCHEDULING)
        if retry.PLACEMENT_BACKOFF.is_spent(self._start_failures):
            self._move(State.RESCHEDULING, error)
            self._move(State.PAUSED, Why.START_GIVEN_UP(error, tries=self._start_failures))
        else:
            delay_s = retry.PLACEMENT_BACKOFF.delay_s(self._start_failures, self._random)
            self._move(State.RESCHEDULING, Why.START_DELAYED(error, delay_s=delay_s))
            self._wake_at = self._now + delay_s

    # The group.

    def _hear(self, news: e.GroupNews, at: float | None) -> None:
        history = self.history
        match news:
            case r.AttemptStarted(attempt):
                self._news_attempt = attempt
                if attempt >= history.next_attempt:
                    self._emit(replace(news, at=at))
            case r.CheckpointCommitted(manifest) if manifest.index >= history.next_index:
                self._outage = ""
                self._emit(news)
                self._validations.add(manifest)
                self._retention.check()
            case r.Noted(warning) if not (at and warning in history.warnings):
                self._emit(news)
            case e.GroupEnded(start_error):
                self._group_alive = False
                if history.turns:
                    self._retention.check()  # The checkpoint that was held for clones may go.
                if start_error and history.outcome is None and not history.pause_wanted:
                    self._reschedule(start_error)
                else:
                    self._carry_on()
                return
        if self._news_attempt and self._news_attempt == history.attempts[-1].number:
            self._follow_attempt(history.attempts[-1], news, at)

    def _follow_attempt(self, attempt: Attempt, news: e.GroupNews, at: float | None) -> None:
        history = self.history
        undecided = history.outcome is None
        if undecided and self.history.state in (State.INITIALIZING, State.PAUSED):
            self._move(State.SCHEDULING)
        match news:
            case r.AttemptStarted() if undecided:
                self._move(State.SCHEDULING)
            case r.NodeDescribed(host) if host not in attempt.nodes:
                self._emit(news)
            case r.WorkersReady():
                if not attempt.workers:
                    self._emit(replace(news, at=at))
                self._start_failures = 0
                if undecided:
                    self._move(State.RUNNING)
            case r.Timed(timing) if not attempt.timing or timing.age_s > attempt.timing.age_s:
                self._emit(news)
            case r.CheckpointRead(name) if (
                name != attempt.checkpoint or attempt.keeps_size or not history.reads_checkpoints
            ):
                self._emit(news)
            case r.WarningHandled() if not history.handles_warnings:
                self._emit(news)
            case r.AttemptFailed() if undecided:
                if attempt.failure is None:
                    self._emit(news)
                self._act_on(news)
            case r.Resizing(reason) if undecided:
                if not attempt.resized:
                    self._emit(news)
                self._move(State.RESTARTING, reason)
            case r.AttemptEnded(returned=returned):
                if attempt.ended_at is None:
                    self._emit(replace(news, at=at))
                self._questions.clear()
                if returned and undecided:
                    self._conclude(ALL_RETURNED)
                    self._move(State.SHUTTING_DOWN)
                elif returned and self.history.is_aborting and self.history.success is None:
                    self._succeed_all_the_same(ALL_RETURNED)
            case e.Preempting(signal) if self.history.state is State.RUNNING:
                self._move(State.PREEMPTING, signal)
            case e.Reported(row):
                self._report_to_judge = row.report
                self._emit(i.Judge(news))
            case e.CheckpointsWanted(rank, validated, timeout_s):
                wait_s = (math.inf if timeout_s is None else timeout_s) if validated else 0.0
                self._questions[rank] = _Question(self._last_news, self._now + wait_s)

    def _act_on(self, failed: r.AttemptFailed) -> None:
        if failed.decision.gives_up:
            self._conclude(failed.failure.outcome)
            self._move(State.SHUTTING_DOWN)
            return
        self._move(State.RESTARTING)
        if not failed.decision.restarts:
            self._outage = failed.failure.cause.message

    def _lose_group(self, fault: Fault | None, stored: e.StoredState) -> None:
        history, self._group_alive = self.history, False
        self._questions.clear()
        if history.outcome is not None:
            fault = None
        elif fault and fault.exit is Exit.WORKER_LOST and history.state is State.PREEMPTING:
            fault = replace(fault, kind=Kind.PREEMPTED, exit=Exit.PREEMPTED)
        last = history.attempts[-1] if self._news_attempt else None
        had_begun = history.open_attempt or (last and (last.decision or last.resized))
        if failed := self._recover(stored, fault):
            if history.state in (State.INITIALIZING, State.PAUSED):
                self._move(State.SCHEDULING)
            self._act_on(failed)
            self._turns.repeat_unsaved_turn()
            if not failed.decision.gives_up:
                self._wake_at = self._now + failed.decision.delay_s
        elif fault and not had_begun:
            self._reschedule(fault.summary)
        else:
            self._carry_on()

    def _recover(self, stored: e.StoredState, cause: Fault | None) -> r.AttemptFailed | None:
        """Record what a lost agent did and never told. Returns its attempt's failure, if new."""
        self._retention.finish_deleting(stored)
        log = AttemptLog.of(self.history, self._spec, self._now)
        records = log.recover(stored, cause, self._random)
        for record in records:
            self._emit(record)
            if isinstance(record, r.CheckpointCommitted):
                self._validations.add(record.manifest)
        if self.history.checkpoints:
            self._retention.check()
        return next((record for record in records if isinstance(record, r.AttemptFailed)), None)
