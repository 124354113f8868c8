"""The job machine.

The next step follows from the journal alone, wherever that was cut off. So a step that failed, a
pause and a new controller all carry on in the same way, by `_plan`.

- A job is never submitted twice without a search for the first: the attempt's token, and the fact
  that it may have been sent, are on disk before the first submit.
- A search can miss a job that turns up late. Of such duplicates, the one that claims the attempt
  is the one that counts, and the others leave.
- An attempt's fate is recorded first. It ends only once none of its jobs can run any more, and
  only then can another start or the run be terminal.
"""

import math
from random import Random
from typing import Any

from msgspec.structs import replace

from runward._core import events as e
from runward._core import retry
from runward._core.history import History
from runward._core.instructions import Leave
from runward._core.job import arrays, ending, retrieval
from runward._core.job.backoff import StepBackoff
from runward._core.job.nodes import known_nodes, nodes_to_avoid
from runward._core.job_steps import (
    Done,
    Failed,
    Refused,
    Seen,
    Step,
    StepEnded,
    StepResult,
    Trouble,
    Verb,
)
from runward._core.machine import Machine
from runward._model import records as r
from runward._model.exit_codes import Exit, ExitCode, Outcome
from runward._model.faults import Failure, Fault, Kind
from runward._model.jobs import JobStatus, Phase, Submission
from runward._model.reasons import Text, Why
from runward._model.spec import JobSpec
from runward._model.states import State

EXAMINE_AGAIN_S = 1.0

_SUCCESS = Outcome.of(Exit.SUCCESS, Why.JOB_EXITED(status=0))
_NODE_FAILED = Fault(Kind.LOST, Exit.NODE_FAILURE, "one of the job's nodes failed")
_VANISHED = Failed(Trouble.OUTAGE, Why.JOB_VANISHED())


class JobMachine(Machine):
    """Takes one batch job from its upload to its outputs, a step at a time."""

    def __init__(self, history: History, spec: JobSpec, random: Random) -> None:
        super().__init__(history)
        self._spec, self._random = spec, random
        self._number = 0
        self._under_way: Step | None = None
        self._wake_at = math.inf
        self._backoff = StepBackoff(spec.cluster.backoff, random)
        self._hurry = True
        self._done = False
        self._met_full_queue = False
        """The last submit met a full queue, so it left no job."""
        self._cancelled: set[str | None] = set()
        """The attempt's jobs that have been told to go. None stands for all that have its token."""
        self._ending: ending.JobEnding | None = None
        self._outputs_awaited_since, self._looked = math.inf, Done()

    def _react(self, event: e.Event) -> None:
        step, history = self._under_way, self.history
        match event:
            case e.Admitted() if history.state is State.INITIALIZING:
                self._move(State.SCHEDULING)
                self._conclude_if_failed()
                self._go_on()
            case StepEnded(number, result) if step and number == step.number:
                self._under_way = None
                self._take_result(step, result)
            case e.Tick() if self._now >= self._wake_at:
                self._step(Verb.PROBE) if history.state is State.PAUSED else self._plan()
            case e.AbortRequested(force=True):
                self._emit(Leave())
            case e.AbortRequested(reason) if not history.is_aborting:
                self._abort(reason)
                self._go_on()
            case e.PauseRequested() if history.outcome is None:
                self._want_pause(True)
                if step is None and history.state is not State.PAUSED:
                    self._pause_if_wanted()
            case e.ResumeRequested() | e.AbortRequested():
                self._want_pause(False)
                self._recover()
                if step is None or step.verb is Verb.PROBE:
                    self._plan()

    def _is_settled(self) -> bool:
        return self._done

    def _next_deadline(self) -> float:
        return self._wake_at

    @property
    def _job(self) -> Submission | None:
        """The open attempt's job."""
        return attempt.job if (attempt := self.history.open_attempt) else None

    @property
    def _has_failed(self) -> bool:
        return bool((attempt := self.history.open_attempt) and attempt.failure)

    @property
    def _is_over(self) -> bool:
        """Whether the fate of the attempt, or of the whole run, is known."""
        return self._has_failed or self.history.outcome is not None

    def _update_job(self, **changes: Any) -> None:
        assert self._job is not None
        if (changed := replace(self._job, **changes)) != self._job:
            self._emit(r.JobChanged(changed))

    # What comes next.

    def _go_on(self) -> None:
        self._recover()
        self._plan()

    def _plan(self) -> None:
        job = self._job
        if self._is_over:
            self._wind_down()
        elif job and job.sent:
            self._step(Verb.POLL if job.id else Verb.FIND)
        elif not self._pause_if_wanted():
            if job is None:
                self._start_attempt()
            self._step(Verb.UPLOAD)

    def _step(self, verb: Verb, job: Submission | None = None) -> None:
        jobs = [attempt.job for attempt in self.history.attempts if attempt.job]
        untouched = not self.history.job_may_have_run
        self._number, self._wake_at = self._number + 1, math.inf
        self._under_way = Step(self._number, verb, job or jobs[-1], self._hurry, untouched)
        self._emit(self._under_way)

    def _start_attempt(self) -> None:
        if self.history.open_attempt is None:
            self._emit(r.AttemptStarted(self.history.next_attempt))
        attempts, token = self.history.attempts, f"{self._random.getrandbits(40):010x}"
        avoid, done = nodes_to_avoid(attempts, self._spec.avoid), arrays.succeeded(attempts)
        self._emit(r.JobChanged(Submission(attempts[-1].number, token, avoid, skipped=done)))
        self._cancelled, self._ending = set(), None
        self._show_state()

    def _submit(self) -> None:
        job = self._job
        assert job is not None
        if not self._pause_if_wanted():
            self._update_job(
                sent=True, doubled=job.doubled or (job.sent and not self._met_full_queue)
            )
            self._met_full_queue = False
            self._step(Verb.SUBMIT)

    def _wind_down(self) -> None:
        job = self._job
        if job and job.sent and job.phase is not Phase.ENDED:
            for job_id in (job.id, None) if job.doubled else (job.id,):
                if job_id not in self._cancelled:
                    self._step(Verb.CANCEL, replace(job, id=job_id))
                    return
            if job.id:
                self._step(Verb.POLL)
                return
        history = self.history
        if history.open_attempt:
            self._emit(r.AttemptEnded(returned=history.success is not None))
        if history.outcome is None:
            assert history.attempts[-1].decision is not None
            self._wake_at = self._now + history.attempts[-1].decision.delay_s
        elif self._spec.outputs and not history.is_aborting and history.job_may_have_run:
            self._step(Verb.LOOK)
        else:
            self._finish()

    def _finish(self) -> None:
        self._under_way, self._wake_at, self._done = None, math.inf, True
        self._recover()

    def _take_result(self, step: Step, result: StepResult) -> None:
        match step.verb, result:
            case _, Failed() as failed:
                self._met_full_queue |= failed.trouble is Trouble.QUEUE_FULL
                self._back_off(step.verb, failed)
            case _, Refused(code):
                self._refuse(code)
            case _, Seen() as seen:
                self._take_status(seen, examined=step.verb is Verb.EXAMINE)
            case Verb.PROBE, _:
                self._plan()  # It stays PAUSED until the step itself has worked.
            case Verb.UPLOAD, _:
                self._recover()
                self._submit()
            case Verb.CANCEL, Done(job_id):
                assert self._job is not None
                self._cancelled |= {step.job.id, job_id}
                self._hurry = True
                self._update_job(id=self._job.id or job_id)
                self._go_on()
            case Verb.LOOK, Done() as looked:
                self._await_outputs(step.job, looked)
            case Verb.RETRIEVE, Done() as fetched:
                self._take_outputs(replace(fetched, short=fetched.short + self._looked.short))
            case Verb.FIND, Done(None):
                self._submit()  # With no recovery, or a submit could fail for ever unpaused.
            case Verb.FIND | Verb.SUBMIT, Done(job_id):
                self._hurry = step.verb is Verb.FIND
                self._update_job(id=job_id, submitted_at=self._now)
                self._go_on()

    def _await_outputs(self, job: Submission, looked: Done) -> None:
        since = self._outputs_awaited_since = min(self._outputs_awaited_since, self._now)
        self._looked, has_succeeded = looked, self.history.success is not None
        if self._now - since >= retrieval.patience_s(looked, job, has_succeeded=has_succeeded):
            self._step(Verb.RETRIEVE)
        else:
            self._show_state()
            self._explain(Why.OUTPUTS_AWAITED(names=[*looked.missing, *looked.short]))
            self._wake_at = self._now + max(EXAMINE_AGAIN_S, (self._now - since) / 4)

    def _take_outputs(self, fetched: Done) -> None:
        success = self.history.success
        failure = retrieval.failure_of(fetched) if success else None
        for warning in () if failure else retrieval.shortfalls(fetched):
            self._emit(r.Noted(warning))
        if success and (outcome := failure or success) != self.history.outcome:
            self._emit(r.Concluded(outcome))
        self._finish()

    # The state that is shown, and trouble.

    def _show_state(self) -> None:
        """Move to the state that the job is in."""
        history, job = self.history, self._job
        if history.outcome is not None:
            # SHUTTING_DOWN is hidden, so the last status stays. In an abort, that may be PAUSED.
            if history.state is State.PAUSED and not history.is_aborting:
                last = history.job
                self._move(State.RUNNING if last and last.started_at else State.SCHEDULING)
            self._move(State.SHUTTING_DOWN)
        elif self._has_failed:
            if history.state in (State.PAUSED, State.RESCHEDULING):
                self._move(State.SCHEDULING)
            self._move(State.RESTARTING)
        else:
            self._move(State.RUNNING if job and job.phase is Phase.RUNNING else State.SCHEDULING)

    def _explain(self, reason: Text) -> None:
        if reason != self.history.reason:
            self._emit(r.Delayed(reason))

    def _pause(self, reason: Text) -> None:
        self._move(State.PAUSED, reason)
        self._explain(reason)

    def _pause_if_wanted(self) -> bool:
        """Pause, if that is wanted and the next thing to do is to submit."""
        if not self.history.pause_wanted or self._is_over or (self._job and self._job.id):
            return False
        self._wake_at = math.inf
        self._pause(Why.PAUSE_REQUESTED())
        return True

    def _recover(self) -> None:
        self._backoff = StepBackoff(self._spec.cluster.backoff, self._random)
        self._show_state()
        self._explain("")

    def _back_off(self, verb: Verb, failed: Failed) -> None:
        wait = self._backoff.add(verb, failed)
        self._hurry, self._wake_at = True, self._now + wait.delay_s
        if wait.pauses:
            self._pause(wait.reason)
        elif not self._pause_if_wanted():
            if failed.trouble is Trouble.QUEUE_FULL:
                self._show_state()
            elif self.history.state is State.SCHEDULING and not (self._job and self._job.id):
                self._move(State.RESCHEDULING)
            self._explain(wait.reason)

    # The job's life and end.

    def _take_status(self, seen: Seen, *, examined: bool) -> None:
        job, status = self._job, seen.status
        assert job is not None
        if seen.claimed_by not in (None, job.id):  # Ours is a duplicate, so follow the other.
            self._hurry, self._ending = True, None
            self._update_job(id=seen.claimed_by, doubled=True, phase=None, reason="", nodes=())
            self._plan()
            return
        self._update_job(tasks=seen.tasks or job.tasks)
        has_just_started = bool(seen.claimed_by or seen.outcome) and job.started_at is None
        if has_just_started:
            self._update_job(started_at=self._now, phase=Phase.RUNNING, reason="")
        is_unanswered = self._hurry and status is None  # As for a job that was just adopted.
        self._hurry = seen.outcome is not None or self._is_over or is_unanswered
        if status is None:  # The scheduler has not answered, so an outage may not be over.
            if not self._backoff.failures:
                self._show_state()
            self._plan()
        elif status.phase in (Phase.ENDED, Phase.ABSENT):
            self._update_job(nodes=known_nodes(job, status))
            self._confirm_cancelled(seen, status) if self._is_over else self._examine(
                seen, examined
            )
        elif seen.lost_node and not self._is_over:  # The run's own budget and choice of nodes hold.
            self._end(_NODE_FAILED, is_queued=True)
        elif status.phase is Phase.NEVER_RUNNABLE and status.cause and not self._is_over:
            self._refuse(status.cause)
        else:
            self._ending = None
            if not (has_just_started and status.phase is Phase.WAITING):  # Files are read last.
                nodes = known_nodes(job, status) if status.phase is Phase.RUNNING else job.nodes
                self._update_job(phase=status.phase, reason=status.reason, nodes=nodes)
            self._go_on()

    def _confirm_cancelled(self, seen: Seen, status: JobStatus) -> None:
        """The job has gone, as it was told to. If it succeeded first, it must not run again."""
        if ending.is_clean(seen) and (status.cause or not self._has_failed):
            self._succeed_all_the_same(_SUCCESS)
        self._update_job(phase=Phase.ENDED, reason="")
        self._go_on()

    def _examine(self, seen: Seen, examined: bool) -> None:
        job = self._job
        assert job is not None
        job_ending = self._ending or ending.JobEnding(self._now, has_started=bool(job.started_at))
        self._ending = job_ending
        job_ending.hear(seen, self._now)
        waited_s, patience_s = (
            job_ending.waited_s(self._now),
            job_ending.patience_s(doubled=job.doubled),
        )
        if not examined:
            is_plain = ending.is_clean(seen) and (seen.claimed_by or not job.doubled)
            self._end(None) if is_plain else self._step(Verb.EXAMINE)
        elif waited_s >= patience_s:
            self._end(job_ending.fault(self._spec.setup))
        elif patience_s < math.inf or waited_s < ending.RECORD_LAG_S:
            self._hurry, self._wake_at = True, self._now + max(EXAMINE_AGAIN_S, waited_s / 4)
        else:
            self._back_off(Verb.EXAMINE, _VANISHED)

    def _end(self, fault: Fault | None, *, is_queued: bool = False) -> None:
        job, spent = self._job, self.history.spent
        assert job is not None
        if fault is None:
            self._conclude(_SUCCESS)
        else:
            ran_s = self._now - (job.started_at or self._now)
            decision = retry.decide_for_job(
                self._spec.retry, spent, fault, self._random, ran_s=ran_s
            )
            self._emit(r.AttemptFailed(Failure((fault,)), decision))
            self._conclude_if_failed()
        # Before a restart even an ended job is cancelled, as its scheduler may yet requeue it.
        if self.history.outcome is not None and not (job.doubled or is_queued):
            self._update_job(phase=Phase.ENDED, reason="")
        self._go_on()

    def _refuse(self, code: ExitCode) -> None:
        job = self._job
        assert job is not None
        left_nodes_out = job.sent and bool(job.avoid)
        if job.id is None and not job.doubled:
            self._update_job(sent=False)
        fault = Fault(Kind.REFUSED, ending.exit_of(code), code.message)
        decision = retry.decide_for_refusal(self.history.spent, left_nodes_out=left_nodes_out)
        self._emit(r.AttemptFailed(Failure((fault,)), decision))
        if not decision.restarts:
            self._conclude(Outcome(code.status, code.name, code.message))
        self._go_on()

    def _conclude_if_failed(self) -> None:
        attempt = self.history.open_attempt
        if attempt and attempt.failure and attempt.decision and not attempt.decision.restarts:
            self._conclude(Outcome.of(attempt.failure.cause.exit, attempt.failure.cause.message))
