"""The job machine.

The next step follows from the journal alone. So a step that failed, a pause and a new controller
all carry on in the same way, by `_plan`, and share one backoff.

A job is never submitted twice without a search for the first: the attempt's token, and the fact
that it may have been sent, are on disk before the first submit.
"""

import math
from collections import Counter
from random import Random
from typing import Any

from msgspec.structs import replace

from runward._core import events as e
from runward._core import records as r
from runward._core import retry
from runward._core.exit_codes import Exit, ExitCode
from runward._core.faults import Failure, Fault, Kind
from runward._core.history import History
from runward._core.instructions import Leave
from runward._core.job import ending
from runward._core.job.status import JobStatus, Phase, Submission
from runward._core.job.steps import Done, Failed, Refused, Seen, Step, StepEnded, Trouble, Verb
from runward._core.machine import Machine
from runward._core.spec import JobSpec
from runward._core.states import State
from runward._core.words import duration

NODE_STRIKES = 2
EXAMINE_AGAIN_S = 1.0


class JobMachine(Machine):
    _on_dismissal = e.Dismissed()

    def __init__(self, history: History, spec: JobSpec, random: Random) -> None:
        super().__init__(history)
        self._spec, self._random = spec, random
        self._number = 0
        self._verb: Verb | None = None
        """The step under way."""
        self._wake_at = math.inf
        self._failures = self._full_replies = 0
        self._cancelled = self._done = False
        self._hurry = True
        self._may_avoid = True
        self._gone: tuple[float, ExitCode | None] | None = None
        """When the job was first seen to have left the queue, and the cause given."""

    def _react(self, event: e.Event) -> None:
        match event:
            case e.Admitted() if self.history.state is State.INITIALIZING:
                self._move(State.SCHEDULING)
                self._go_on()
            case StepEnded(number, result) if number == self._number and self._verb:
                verb, self._verb = self._verb, None
                match result:
                    case Failed():
                        self._back_off(verb, result)
                    case Refused(code):
                        self._refuse(code)
                    case Seen():
                        self._examine(result) if verb is Verb.EXAMINE else self._watch(result)
                    case Done():
                        self._advance(verb, result)
            case e.Tick() if self._now >= self._wake_at:
                self._step(Verb.PROBE) if self.history.state is State.PAUSED else self._plan()
            case e.Dismissed() | e.AbortRequested(force=True):
                self._do(Leave())
            case e.AbortRequested(reason) if not self.history.is_aborting:
                self._conclude(Exit.ABORTED.because(reason), overrule=True)
                self._go_on()
            case e.PauseRequested() if self.history.outcome is None:
                self._want_pause(True)
                if self._verb is None and self.history.state is not State.PAUSED:
                    self._hold_back()
            case e.ResumeRequested():
                self._want_pause(False)
                if self._verb in (None, Verb.PROBE) or self.history.state is State.PAUSED:
                    self._go_on()

    def _is_settled(self) -> bool:
        return self._done

    def _next_deadline(self) -> float:
        return self._wake_at

    @property
    def _job(self) -> Submission | None:
        """That of the open attempt."""
        return attempt.job if (attempt := self.history.open_attempt) else None

    def _note(self, **changes: Any) -> None:
        assert self._job is not None
        if (changed := replace(self._job, **changes)) != self._job:
            self._record(r.JobChanged(changed))

    # What comes next.

    def _go_on(self) -> None:
        self._recover()
        self._plan()

    def _plan(self) -> None:
        job, concluded = self._job, self.history.outcome is not None
        if concluded and job and job.sent and not self._cancelled:
            self._step(Verb.CANCEL)
        elif job and job.id:
            self._step(Verb.POLL)
        elif concluded:
            self._close()
        elif job and job.sent:
            self._step(Verb.FIND)
        elif not self._hold_back():
            if job is None:
                self._start_attempt()
            self._step(Verb.UPLOAD)

    def _step(self, verb: Verb) -> None:
        jobs = [attempt.job for attempt in self.history.attempts if attempt.job]
        self._number, self._verb, self._wake_at = self._number + 1, verb, math.inf
        untouched = not any(job.id for job in jobs)
        self._do(Step(self._number, verb, jobs[-1], self._hurry, untouched))

    def _start_attempt(self) -> None:
        strikes = Counter(
            node
            for attempt in self.history.attempts
            if attempt.job and attempt.failure and attempt.failure.cause.exit is Exit.NODE_FAILURE
            for node in attempt.job.nodes
        )
        avoid = sorted(node for node, count in strikes.items() if count >= NODE_STRIKES)
        number, token = self.history.next_attempt, f"{self._random.getrandbits(40):010x}"
        self._record(r.AttemptStarted(number))
        self._record(r.JobChanged(Submission(number, token, tuple(avoid) * self._may_avoid)))
        self._stand()

    def _hold_back(self) -> bool:
        """Pause, if that is wanted and no job is known to exist."""
        if not self.history.pause_wanted or (self._job and self._job.id):
            return False
        self._verb, self._wake_at = None, math.inf
        self._move(State.PAUSED, "paused on request")
        return True

    def _close(self) -> None:
        if self._job:
            self._record(r.AttemptEnded())
        has_run = any(attempt.job and attempt.job.started_at for attempt in self.history.attempts)
        if self._spec.outputs and has_run and not self.history.is_aborting:
            self._step(Verb.RETRIEVE)
        else:
            self._finish()

    def _finish(self) -> None:
        self._verb, self._wake_at, self._done = None, math.inf, True
        self._recover()

    def _stand(self) -> None:
        """Move to the state that the job is in."""
        job = self._job
        if self.history.outcome is None:
            self._move(State.RUNNING if job and job.phase is Phase.RUNNING else State.SCHEDULING)
            return
        if self.history.state is State.PAUSED:  # A hidden state would leave it showing.
            self._move(State.RUNNING)
        self._move(State.SHUTTING_DOWN)

    def _advance(self, verb: Verb, done: Done) -> None:
        if verb is Verb.PROBE:
            self._plan()  # It stays PAUSED until the step itself has worked.
        elif verb is Verb.RETRIEVE:
            if done.missing:
                self._record(r.Noted(f"the job left no {', '.join(done.missing)}"))
            self._finish()
        elif verb is Verb.CANCEL:
            self._cancelled = self._hurry = True
            self._note(id=done.job_id)
            self._go_on()
        elif done.job_id is not None:
            self._hurry = verb is Verb.FIND
            self._note(id=done.job_id, submitted_at=self._now)
            self._go_on()
        else:
            if verb is Verb.UPLOAD:
                self._recover()
            if not self._hold_back():
                self._note(sent=True)
                self._step(Verb.SUBMIT)

    # Trouble.

    def _recover(self) -> None:
        self._failures = self._full_replies = 0
        self._stand()
        if self.history.reason:
            self._record(r.Delayed(""))

    def _back_off(self, verb: Verb, failed: Failed) -> None:
        backoff, problem = self._spec.cluster.backoff, f"could not {verb}: {failed.reason}"
        self._hurry = True
        if failed.trouble is Trouble.LOCKED_OUT:
            self._pause(problem, probe_in_s=math.inf)
        elif failed.trouble is Trouble.QUEUE_FULL:
            self._failures, self._full_replies = 0, self._full_replies + 1
            self._stand()
            if self._full_replies == 1 or not self.history.reason:
                self._record(r.Delayed(f"waiting for room in the queue: {failed.reason}"))
            self._wake_at = self._now + backoff.delay_s(self._full_replies, self._random)
        else:
            self._failures += 1
            delay_s = backoff.delay_s(min(self._failures, backoff.tries or 1), self._random)
            if backoff.is_spent(self._failures) or self.history.state is State.PAUSED:
                self._pause(problem, probe_in_s=delay_s)
                return
            if self.history.state is State.SCHEDULING and not (self._job and self._job.id):
                self._move(State.RESCHEDULING)
            tries = f"try {self._failures} of {backoff.tries}, the next in {duration(delay_s)}"
            self._record(r.Delayed(f"{problem} ({tries})"))
            self._wake_at = self._now + delay_s

    def _pause(self, reason: str, probe_in_s: float) -> None:
        if self.history.state is State.PAUSED and probe_in_s == math.inf:
            self._record(r.Delayed(reason))
        self._move(State.PAUSED, reason)
        self._wake_at = self._now + probe_in_s

    # The job's life and end.

    def _watch(self, seen: Seen) -> None:
        job, status = self._job, seen.status
        assert job is not None
        if seen.claimed_by not in (None, job.id):  # Ours is the duplicate, and will leave.
            self._gone, self._cancelled = None, False
            self._note(id=seen.claimed_by)
            self._plan()
            return
        if seen.claimed_by and job.started_at is None:
            self._note(started_at=self._now, phase=Phase.RUNNING, reason="")
        self._hurry = seen.outcome is not None or self._cancelled
        if status is None:
            if not self._failures:
                self._stand()
            self._plan()
        elif status.phase in (Phase.ENDED, Phase.ABSENT):
            self._see_gone(seen, status)
        elif status.phase is Phase.NEVER_RUNNABLE and status.cause and not self.history.outcome:
            self._refuse(status.cause)
        else:
            self._gone = None
            if not (status.phase is Phase.WAITING and seen.claimed_by and not job.started_at):
                self._note(phase=status.phase, reason=status.reason, nodes=status.nodes)
            self._go_on()

    def _see_gone(self, seen: Seen, status: JobStatus) -> None:
        outcome = self.history.outcome
        if outcome is not None:
            if ending.is_clean(seen):  # The cancel came too late, so `resume` must not rerun it.
                self._record(r.Concluded(_SUCCESS))
                self._record(r.Concluded(outcome))
            self._end_attempt(status)
            self._go_on()
        elif ending.is_clean(seen):
            self._end(None, status)
        else:
            since, cause = self._gone or (self._now, None)
            self._gone = since, status.cause or cause
            if status.nodes:
                self._note(nodes=status.nodes)
            self._step(Verb.EXAMINE)

    def _examine(self, seen: Seen) -> None:
        assert self._gone is not None
        assert seen.status is not None
        since, cause = self._gone
        cause, waited_s = seen.status.cause or cause, self._now - since
        patience_s = ending.patience_s(cause, seen.outcome)
        if waited_s >= patience_s:
            self._end(ending.fault_of(cause, seen, self._spec.setup), seen.status)
        elif patience_s < math.inf or waited_s < ending.RECORD_LAG_S:
            self._hurry, self._wake_at = True, self._now + EXAMINE_AGAIN_S
        else:  # An empty reply proves nothing, so this is never taken for a failure.
            unknown = "it is not in the queue, and has left no outcome. If it is lost, abort it"
            self._back_off(Verb.EXAMINE, Failed(Trouble.OUTAGE, unknown))

    def _end(self, fault: Fault | None, status: JobStatus) -> None:
        job, spent = self._job, self.history.spent
        assert job is not None
        if fault is None:
            self._conclude(_SUCCESS)
            self._end_attempt(status, returned=True)
            self._go_on()
            return
        if job.started_at and self._now - job.started_at >= retry.PROGRESS_S:
            spent = spent.after_progress()
        decision = retry.decide(self._spec.retry, spent, fault, self._random)
        self._record(r.AttemptFailed(Failure((fault,)), decision))
        if decision.restarts:
            self._recover()
            self._end_attempt(status)
            self._move(State.RESTARTING)
            self._wake_at = self._now + decision.delay_s
        else:
            self._conclude(fault.exit.because(fault.message))
            self._end_attempt(status)
            self._go_on()

    def _end_attempt(self, status: JobStatus, *, returned: bool = False) -> None:
        assert self._job is not None
        self._note(phase=Phase.ENDED, reason="", nodes=status.nodes or self._job.nodes)
        self._record(r.AttemptEnded(returned=returned))
        self._gone = None

    def _refuse(self, code: ExitCode) -> None:
        job = self._job
        assert job is not None
        if job.id is None:
            self._record(r.AttemptEnded())
        if job.avoid and job.id is None:  # Perhaps only the nodes that we left out would do.
            self._may_avoid = False
        else:
            fault = Fault(Kind.REFUSED, ending.exit_of(code), code.message)
            decision = retry.decide(self._spec.retry, self.history.spent, fault, self._random)
            self._record(r.AttemptFailed(Failure((fault,)), decision))
            self._conclude(code)
        self._go_on()


_SUCCESS = Exit.SUCCESS.because("the job exited with status 0")
