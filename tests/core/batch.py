"""A job machine, a model scheduler and a model job folder, on a fake clock.

`Site` is what is really so, and answers steps as the launcher would. `Batch` plays the controller,
and asserts the machine's promises against the site at every record and step.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from runward._core import events as e
from runward._core.instructions import Leave, Tidy
from runward._core.job.machine import JobMachine
from runward._core.job_steps import Done, Failed, Refused, Seen, Step, StepEnded, Trouble, Verb
from runward._core.opening import open_to_abort, open_tree
from runward._core.pool.faults import VACATED
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.jobs import JobStatus, Phase, ScriptOutcome
from runward._model.retry import Backoff
from runward._model.spec import ClusterSpec, JobSpec
from runward._model.states import TERMINAL, TRANSITIONS, State
from tests.core.kit import detail_of, word

OUTAGE = Failed(Trouble.OUTAGE, "timed out")
FULL = Failed(Trouble.QUEUE_FULL, "too many jobs")
LOCKED_OUT = Failed(Trouble.LOCKED_OUT, "Permission denied")
NO_QUEUE = Exit.INVALID_QUEUE.because("no such queue")
TOO_LONG = Exit.INVALID_TIME_LIMIT.because("too long")
ABSENT = JobStatus(Phase.ABSENT)
FENCE = "nobody"
MAX_MOVES = 3000

ENDINGS = {  # What the scheduler records, and what the job writes down.
    "success": (Exit.SUCCESS, ScriptOutcome(0)),
    "exit 3": (Exit.NONZERO_EXIT, ScriptOutcome(3)),
    "vacated": (Exit.NONZERO_EXIT, ScriptOutcome(VACATED)),
    "set-up": (Exit.NONZERO_EXIT, ScriptOutcome(1, setup_line=0)),
    "memory": (Exit.OUT_OF_MEMORY, ScriptOutcome(137)),
    "time limit": (Exit.OUT_OF_WALLTIME, ScriptOutcome(0, terminated=True)),
    "preempted": (Exit.PREEMPTED, ScriptOutcome(143, terminated=True)),
    "cancelled": (Exit.CANCELLED, ScriptOutcome(143, terminated=True)),
    "node": (Exit.NODE_FAILURE, None),
}
NETWORK = ["outage", "lost reply", "late job", "full", "lock-out", "empty poll", "stale", "slow"]
HARMLESS = [*NETWORK, "purge", "pause", "resume", "crash", "torn write"]
TROUBLES = [*HARMLESS, *ENDINGS, "requeue", "refuse", "never", "drop", "abort", "abort, take over"]


def job_spec(tries=3, **settings):
    cluster = ClusterSpec("model", Backoff(5.0, 80.0, tries), 5.0)
    return JobSpec(cluster, "job", None, ("true",), setup=("module load x",), **settings)


@dataclass
class Queued:
    id: str
    attempt: int
    arrives_at: float
    phase: Phase = Phase.WAITING
    ending: str | None = None
    """The script has ended so, or is being made to. The job may still be in the queue."""
    ended_at: float = math.inf
    cancelled: bool = False
    purged: bool = False


@dataclass
class Files:
    claim: str | None = None
    claim_shows_at: float = math.inf
    outcome: ScriptOutcome | None = None
    outcome_shows_at: float = math.inf


@dataclass
class Site:
    random: object
    file_lag_s: float = 0.0
    record_lag_s: float = 0.0
    """Infinite where there is no accounting."""
    now: float = 1.0
    jobs: dict = field(default_factory=dict)
    folders: dict = field(default_factory=dict)
    runs: Counter = field(default_factory=Counter)
    """How often each attempt has run the user's code, less the scheduler's own requeues."""
    successes: int = 0

    @property
    def live(self):
        return [job for job in self.jobs.values() if job.phase is not Phase.ENDED]

    def can_run(self, job):
        """It runs the user's code, or would if it started."""
        return job.phase is not Phase.ENDED and self.folders[job.attempt].claim in (None, job.id)

    def move(self, job):
        """Take a job one stage on."""
        files = self.folders[job.attempt]
        if job.ending:
            job.phase, job.ended_at = Phase.ENDED, self.now
        elif job.cancelled:
            self.end(job, "cancelled")
        elif job.phase is Phase.RUNNING:
            self.end(job, "success")
        elif job.phase is Phase.WAITING:
            job.phase = Phase.RUNNING
            if files.claim is None:
                files.claim, files.claim_shows_at = job.id, self._lagged()
                self.runs[job.attempt] += 1
            if files.claim == job.id:
                files.outcome = None
            else:
                job.ending = "success"

    def end(self, job, ending):
        files, job.ending = self.folders[job.attempt], ending
        if files.claim == job.id and job.phase is Phase.RUNNING:
            files.outcome, files.outcome_shows_at = ENDINGS[ending][1], self._lagged()
            self.successes += ending == "success"

    def accept(self, attempt, delay_s=0.0):
        job = Queued(str(len(self.jobs) + 1), attempt, self.now + delay_s)
        self.jobs[job.id] = job
        return job.id

    def answer(self, step, *, empty=False):
        attempt, job = step.job.attempt, self.jobs.get(step.job.id)
        match step.verb:
            case Verb.UPLOAD:
                assert all(other.attempt != attempt for other in self.jobs.values())
                self.folders[attempt] = Files()
            case Verb.SUBMIT:
                return Done(self.accept(attempt))
            case Verb.FIND:
                return Done(next(iter(self._find(attempt)), None))
            case Verb.POLL:
                return self._seen(attempt, ABSENT if empty or job.purged else self._status(job))
            case Verb.EXAMINE:
                return self._seen(attempt, self._status(job) if self._is_known(job) else ABSENT)
            case Verb.CANCEL:
                files = self.folders[attempt]
                files.claim, files.claim_shows_at = files.claim or FENCE, 0.0
                ids = [job.id] if job else self._find(attempt)
                for job_id in ids:
                    self.jobs[job_id].cancelled = True
                return Done(next(iter(ids), None))
        return Done()

    def look(self, attempt):
        files = self.folders[attempt]
        claim = files.claim if files.claim != FENCE and self.now >= files.claim_shows_at else None
        return claim, files.outcome if self.now >= files.outcome_shows_at else None

    def _seen(self, attempt, status):
        return Seen(status, *self.look(attempt))

    def _lagged(self):
        return self.now + self.random.uniform(0, self.file_lag_s)

    def _is_known(self, job):
        ended = job.phase is Phase.ENDED
        return ended and (not job.purged or self.now >= job.ended_at + self.record_lag_s)

    def _find(self, attempt):
        ids = [
            job.id
            for job in self.jobs.values()
            if job.attempt == attempt and job.arrives_at <= self.now
            if not job.purged or self._is_known(job)
        ]
        return [owner, *ids] if (owner := self.look(attempt)[0]) else ids

    def _status(self, job):
        if job.phase is Phase.ENDED:
            return JobStatus(job.phase, nodes=("n1",), cause=ENDINGS[job.ending][0].because("so"))
        return JobStatus(job.phase, cause=TOO_LONG if job.phase is Phase.NEVER_RUNNABLE else None)


class Batch:
    def __init__(self, spec, site):
        self.spec, self.site, self.random = spec, site, site.random
        self.journal = []
        self.step = self._cut_at = None
        self._unsearched, self._old_results = set(), []
        self._retrieved = False
        self.reopen()

    @property
    def history(self):
        return self.tree.root

    def reopen(self, abort=False):
        """A new controller reads the journal. With `abort`, that is all it is there for."""
        self.tree = self.replay()
        [(_, opened)] = open_to_abort(self.tree) if abort else open_tree(self.tree, self.spec)
        self.journal.append(r.Entry(r.ROOT, self.site.now, opened))
        self.tree.apply(self.journal[-1])
        self.machine = JobMachine(self.history, self.spec, self.random)
        self.step, self._locked_out, self._old_results = None, False, []
        self.send(e.Admitted())

    def replay(self):
        tree = RunTree()
        for entry in msgspec.json.decode(msgspec.json.encode(self.journal), type=list[r.Entry]):
            tree.apply(entry)
        return tree

    def send(self, event):
        if isinstance(event, e.ResumeRequested | e.AbortRequested):
            self._locked_out = False
        state = self.history.state
        out = self.machine.handle(event, self.site.now)
        records = [output for output in out if isinstance(output, r.Record)]
        if is_torn := self._cut_at is not None and bool(records):
            records, self._cut_at = records[: round(self._cut_at * len(records))], None
        for record in records:
            if isinstance(record, r.Moved):
                assert record.state in TRANSITIONS[state]
                state = record.state
            self._check(record)
            word(record)
            self.journal.append(r.Entry(r.ROOT, self.site.now, record))
        if is_torn and state not in TERMINAL:
            self._abandon_step()
            self.reopen()
            return
        assert Leave() not in out
        assert detail_of(self.tree)
        for step in (output for output in out if isinstance(output, Step)):
            self._begin(step)
        if Tidy() in out:
            self.send(e.Tidied())
        elif not self.history.is_terminal and self.step is None:
            is_waiting = self.machine.deadline < math.inf
            assert is_waiting or self._locked_out or self.history.pause_wanted, "stuck"
            assert is_waiting or self.history.state is State.PAUSED, "stuck"

    def reply(self, result):
        step, self.step = self.step, None
        self._old_results.append(StepEnded(step.number, result))
        self._locked_out = result is LOCKED_OUT
        if step.verb is Verb.FIND and isinstance(result, Done):
            self._unsearched.discard(step.job.token)
        if isinstance(result, Refused):
            self._unsearched.discard(step.job.token)
        self._retrieved |= step.verb is Verb.RETRIEVE and isinstance(result, Done)
        self.send(self._old_results[-1])

    def move(self):
        """One thing happens, as it would in a healthy world."""
        site = self.site
        site.now += 0.25
        jobs = [job for job in site.live if job.arrives_at <= site.now]
        if jobs and self.random.random() < 0.3:
            site.move(self.random.choice(jobs))
        elif self.step is None:
            if self.machine.deadline < math.inf:
                site.now = max(site.now, self.machine.deadline)
            self.send(e.Tick())
        elif self.step.verb is Verb.POLL and self.random.random() < 0.2:
            self.reply(Seen(None, *site.look(self.step.job.attempt)))
        else:
            self.reply(site.answer(self.step))

    def suffer(self, trouble):
        site, step, verb = self.site, self.step, self.step and self.step.verb
        job = self.random.choice(site.live) if site.live else None
        job = job if job and job.arrives_at <= site.now else None
        is_running = job and job.phase is Phase.RUNNING and not job.ending
        match trouble:
            case "outage" | "lock-out" if step:
                self.reply(OUTAGE if trouble == "outage" else LOCKED_OUT)
            case "lost reply" if step:
                site.answer(step)
                self.reply(OUTAGE)
            case "late job" if verb is Verb.SUBMIT:
                site.accept(step.job.attempt, self.random.uniform(4, 12))
                self.reply(OUTAGE)
            case "full" if verb is Verb.SUBMIT:
                self.reply(FULL)
                assert self.history.state is not State.PAUSED or self.history.pause_wanted
            case "refuse" if verb is Verb.SUBMIT:
                is_last_word = self._cut_at is None and not (step.job.avoid or step.job.doubled)
                has_run = any(other.attempt < step.job.attempt for other in site.jobs.values())
                self.reply(Refused(NO_QUEUE))
                assert self.history.is_terminal or has_run or not is_last_word
            case "empty poll" if verb is Verb.POLL:
                # Of a job that has told its end, or was told to go, the lie can't be detected.
                polled = site.jobs[step.job.id]
                if not (polled.cancelled or site.folders[polled.attempt].outcome):
                    self.reply(site.answer(step, empty=True))
            case "stale" if self._old_results:
                length = len(self.journal)
                self.send(self.random.choice(self._old_results))
                assert (len(self.journal), self.step) == (length, step)
            case "slow":
                site.now += self.random.choice([5, 100])
            case "purge":
                for ended in site.jobs.values():
                    # With no account at all a job's end stays unknown, which an example covers.
                    told = ended.ending and site.folders[ended.attempt].outcome
                    ended.purged = ended.phase is Phase.ENDED and (
                        ended.purged or bool(told) or site.record_lag_s < math.inf
                    )
            case "requeue" if is_running and not job.cancelled:
                site.end(job, "preempted")
                job.phase, job.ending = Phase.WAITING, None
            case "never" if job and job.phase is Phase.WAITING and not job.ending:
                job.phase = Phase.NEVER_RUNNABLE
            case "drop" if job and job.phase is Phase.WAITING and not job.ending:
                site.end(job, self.random.choice(["node", "cancelled"]))
            case _ if trouble in ENDINGS and is_running:
                site.end(job, trouble)
            case "pause":
                self.send(e.PauseRequested())
            case "resume":
                self.send(e.ResumeRequested())
            case "abort":
                self.send(e.AbortRequested("asked"))
            case "crash" | "abort, take over":
                self._abandon_step()
                self.reopen(abort=trouble != "crash")
            case "torn write":
                self._cut_at = self.random.random()
            case _:
                self.move()

    def shake(self, troubles, moves):
        # Submits are few, and most of what can go wrong starts with one.
        for _ in range(moves):
            if self.history.is_terminal:
                return
            odds = 0.8 if self.step and self.step.verb is Verb.SUBMIT else 0.35
            trouble = self.random.choice(troubles)
            self.suffer(trouble) if self.random.random() < odds else self.move()

    def finish(self):
        """The world is healthy from now on, and a person mends what only a person can."""
        self._cut_at = None
        for _ in range(MAX_MOVES):
            if self.history.is_terminal:
                assert self.replay() == self.tree
                return
            if self._locked_out or self.history.pause_wanted:
                self.send(e.ResumeRequested())
            self.move()
        raise AssertionError(f"it never ends: {detail_of(self.tree)}")

    def _abandon_step(self):
        """A submit that is cut short may get through all the same, even later."""
        step, self.step = self.step, None
        if step and step.verb is Verb.SUBMIT and self.random.random() < 0.7:
            self.site.accept(step.job.attempt, self.random.choice([0, 2]))

    def _begin(self, step):
        assert not self._locked_out, "a lock-out was probed"
        self._abandon_step()
        self.step = step
        if step.verb is Verb.SUBMIT:
            assert not self.history.pause_wanted
            assert self.history.outcome is None
            assert self.history.attempts[-1].job.sent
            assert step.job.token not in self._unsearched, "submitted again with no search"
            self._unsearched.add(step.job.token)
            self._retrieved = False

    def _check(self, record):
        site = self.site
        match record:
            case r.AttemptStarted() | r.AttemptEnded():
                assert not any(map(site.can_run, site.live)), "an earlier job is alive"
            case r.AttemptFailed(failure) if failure.cause.kind is not Kind.REFUSED:
                assert site.jobs[self.history.attempts[-1].job.id].phase is Phase.ENDED
            case r.Concluded(outcome) if outcome.status == Exit.SUCCESS:
                assert site.successes, "the script has not succeeded"
            case r.Moved(state) if state in TERMINAL:
                attempts = self.history.attempts
                assert all(attempt.ended_at for attempt in attempts)
                assert not any(map(site.can_run, site.live))
                assert not {a.job.id for a in attempts if a.job} & {job.id for job in site.live}
                assert set(site.runs.values()) <= {1}
                if state is State.FINISHED and self.spec.outputs:
                    assert self._retrieved, "the outputs were not retrieved"
