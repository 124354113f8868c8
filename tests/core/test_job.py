"""The job machine, a step at a time."""

import math
from random import Random

import pytest

from runward._core import events as e
from runward._core.instructions import Leave, Tidy
from runward._core.job import ending, pace
from runward._core.job.machine import JobMachine
from runward._core.job_steps import Done, Refused, Seen, Step, StepEnded, Verb
from runward._core.opening import open_run
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.exit_codes import Exit, ExitCode
from runward._model.jobs import JobStatus, Phase, ScriptOutcome
from runward._model.retry import RetryPolicy, Verdict
from runward._model.states import State
from runward._present.reasons import exit_code_of, say
from tests.core.batch import ABSENT, FULL, LOCKED_OUT, NO_QUEUE, OUTAGE, TOO_LONG, job_spec
from tests.core.kit import ABORT, detail_of, only

RUNNING = JobStatus(Phase.RUNNING, nodes=("n1",))


def ended(exit_):
    return JobStatus(Phase.ENDED, nodes=("n1",), cause=exit_.because(exit_.name.lower()))


class Job:
    """A job machine whose launcher is played by the test. `step` is the one under way."""

    def __init__(self, **settings):
        self.spec, self.now, self.records = job_spec(**settings), 1.0, []
        self.reopen()

    @property
    def detail(self):
        return detail_of(self._tree)

    def reopen(self, after=None):
        """A new controller takes over, from a journal that ends with the last `after` record."""
        while after and not isinstance(self.records[-1], after):
            self.records.pop()
        self._tree = tree = RunTree()
        for record in self.records:
            tree.apply(r.Entry(r.ROOT, self.now, record))
        self.records.append(open_run(tree.get(r.ROOT), self.spec))
        tree.apply(r.Entry(r.ROOT, self.now, self.records[-1]))
        self.history, self.step = tree.root, None
        self.machine = JobMachine(self.history, self.spec, Random(len(self.records)))
        self.send(e.Admitted())

    def send(self, event):
        out = self.machine.handle(event, self.now)
        self.records += only(r.Record, out)
        self.step = next(iter(only(Step, out)), self.step)
        return out + self.send(e.Tidied()) if Tidy() in out else out

    def answer(self, verb, result=None):
        assert self.step.verb is verb
        step, self.step = self.step, None
        return self.send(StepEnded(step.number, result or Done()))

    def wait(self):
        assert self.step is None
        waited_s, self.now = self.machine.deadline - self.now, self.machine.deadline
        assert self.now < math.inf
        self.send(e.Tick())
        return waited_s

    def submit(self, job_id="1"):
        self.answer(Verb.UPLOAD)
        self.answer(Verb.SUBMIT, Done(job_id))
        return self

    def lose_a_reply(self):
        self.answer(Verb.UPLOAD)
        self.answer(Verb.SUBMIT, OUTAGE)
        self.wait()
        return self

    def see_gone(self, seen):
        self.answer(Verb.POLL, seen)
        self.answer(Verb.EXAMINE, seen)

    def see_gone_until_judged(self, seen):
        began = self.now
        self.see_gone(seen)
        while self.history.outcome is None:
            self.wait()
            self.see_gone(seen)
        return self.now - began

    def lose_its_node(self, job_id):
        seen = Seen(ended(Exit.NODE_FAILURE), job_id)
        self.submit(job_id).see_gone(seen)
        self.answer(Verb.CANCEL, Done(job_id))
        self.answer(Verb.POLL, seen)
        self.wait()


def test_a_job_finishes_only_once_it_has_left_the_queue_and_its_outputs_are_back():
    job = Job(outputs=("a", "b")).submit()
    job.answer(Verb.POLL, Seen(JobStatus(Phase.WAITING, "Priority")))
    assert (job.history.status, job.detail) == (State.SCHEDULING, "job 1 is waiting (Priority)")
    job.answer(Verb.POLL, Seen(RUNNING, "1", ScriptOutcome(0)))
    assert (job.history.outcome, job.step.hurry) == (None, True)
    job.answer(Verb.POLL, Seen(ABSENT, "1", ScriptOutcome(0)))
    assert (job.history.status, job.detail) == (State.RUNNING, "job ended, retrieving outputs")
    job.answer(Verb.LOOK)
    job.answer(Verb.RETRIEVE, Done(missing=("b*",)))
    assert job.history.status is State.FINISHED
    assert list(map(say, job.history.warnings)) == ["the job left no b*"]


@pytest.mark.parametrize(("may_lag", "patience_s"), [(False, 10), (True, 60)])
def test_a_named_output_is_awaited_and_then_fails_the_job_until_resume_finds_it(
    may_lag, patience_s
):
    job, waited_s = Job(outputs=("a",)).submit(), 0
    job.answer(Verb.POLL, Seen(ABSENT, "1", ScriptOutcome(0)))
    job.answer(Verb.LOOK, Done(missing=("a",), may_lag=may_lag))
    while job.step is None:
        assert "waiting for the filesystem to show a" in job.detail
        waited_s += job.wait()
        job.answer(Verb.LOOK, Done(missing=("a",), may_lag=may_lag))
    assert patience_s <= waited_s <= 1.25 * patience_s
    job.answer(Verb.RETRIEVE, Done(missing=("a",)))
    assert (job.history.status, job.history.outcome.name) == (State.ERRORED, "OUTPUT_MISSING")
    job.reopen()
    job.answer(Verb.LOOK)
    job.answer(Verb.RETRIEVE)
    assert (job.history.status, len(job.history.attempts)) == (State.FINISHED, 1)


@pytest.mark.parametrize("code", [NO_QUEUE, ExitCode(999, "SITE_RULE", "no")])
def test_a_refusal_ends_the_run_at_once_with_its_own_code(code):
    job = Job(outputs=("a",))
    job.answer(Verb.UPLOAD)
    job.answer(Verb.SUBMIT, Refused(code))
    assert (job.history.status, exit_code_of(job.history.final_outcome)) == (State.ERRORED, code)


def test_a_job_that_can_never_run_is_cancelled_first():
    job = Job(outputs=("a",)).submit()
    job.answer(Verb.POLL, Seen(JobStatus(Phase.NEVER_RUNNABLE, cause=TOO_LONG)))
    job.answer(Verb.CANCEL, Done("1"))
    job.answer(Verb.POLL, Seen(ended(Exit.CANCELLED)))
    assert exit_code_of(job.history.final_outcome) == TOO_LONG


def test_a_refusal_after_a_lost_reply_leaves_no_orphan():
    job = Job().lose_a_reply()
    job.answer(Verb.FIND)
    job.answer(Verb.SUBMIT, Refused(NO_QUEUE))
    job.answer(Verb.CANCEL, Done("1"))
    assert not job.history.is_terminal
    job.answer(Verb.POLL, Seen(ABSENT))
    assert exit_code_of(job.history.final_outcome) == NO_QUEUE


def test_an_outage_gets_backoff_then_a_pause_that_a_probe_ends():
    job = Job().submit()
    for tries, full_s in ((1, 5), (2, 10)):
        job.answer(Verb.POLL, OUTAGE)
        assert f"could not ask about the job: timed out (try {tries} of 3" in job.detail
        assert 0.75 * full_s <= job.wait() <= full_s
    job.answer(Verb.POLL, OUTAGE)
    length = len(job.records)
    for _ in range(5):
        assert 15 <= job.wait() <= 20
        job.answer(Verb.PROBE, OUTAGE)
    job.wait()
    job.answer(Verb.PROBE)
    assert (job.history.status, len(job.records)) == (State.PAUSED, length)
    job.answer(Verb.POLL, Seen(RUNNING, "1"))
    assert (job.history.status, job.detail) == (State.RUNNING, "job 1 is running on n1")


def test_a_submit_that_keeps_failing_pauses_although_each_search_works():
    job = Job(tries=2).lose_a_reply()
    job.answer(Verb.FIND)
    job.answer(Verb.SUBMIT, OUTAGE)
    assert job.history.status is State.PAUSED


def test_a_resume_does_not_cut_a_submit_short():
    job = Job(tries=1).lose_a_reply()
    job.answer(Verb.PROBE)
    job.answer(Verb.FIND)
    assert not only(Step, job.send(e.ResumeRequested()))
    assert (job.history.status, job.step.verb) == (State.SCHEDULING, Verb.SUBMIT)


def test_a_lock_out_waits_for_a_person_who_may_ask_to_abort_again():
    job = Job().submit()
    job.send(ABORT)
    job.answer(Verb.CANCEL, LOCKED_OUT)
    assert (job.history.status, job.machine.deadline) == (State.PAUSED, math.inf)
    job.send(ABORT)
    assert (job.history.status, job.step.verb) == (State.PAUSED, Verb.CANCEL)


def test_a_full_queue_spends_no_tries_and_leaves_no_duplicates():
    job = Job(tries=1)
    job.answer(Verb.UPLOAD)
    for _ in range(20):
        job.answer(Verb.SUBMIT, FULL)
        assert job.history.status is State.SCHEDULING
        assert job.wait() <= 80
        job.answer(Verb.FIND)
    assert [say(delayed.reason) for delayed in only(r.Delayed, job.records)] == [
        "waiting for room in the queue: too many jobs"
    ]
    assert not job.step.job.doubled


def test_a_pause_holds_back_the_submit():
    job = Job()
    job.send(e.PauseRequested())
    job.answer(Verb.UPLOAD)
    assert (job.history.status, job.step) == (State.PAUSED, None)
    job.send(e.ResumeRequested())
    assert job.submit().step.verb is Verb.POLL


def test_a_forced_abort_leaves_the_job_alone():
    assert Job().submit().send(e.AbortRequested("again", force=True)) == [Leave()]


def test_the_exit_0_of_a_duplicate_is_never_taken_for_the_script_s():
    job = Job().lose_a_reply()
    job.answer(Verb.FIND)
    job.answer(Verb.SUBMIT, Done("2"))
    while job.now < 10 * ending.FILE_LAG_S:
        job.see_gone(Seen(ended(Exit.SUCCESS)))
        job.wait()
        if job.step.verb is Verb.PROBE:
            job.answer(Verb.PROBE)
    job.answer(Verb.POLL, Seen(ended(Exit.SUCCESS)))
    job.answer(Verb.EXAMINE, Seen(ended(Exit.SUCCESS), "1", ScriptOutcome(3)))
    assert (job.history.outcome, job.step.job.id) == (None, "1")


def test_a_job_that_vanishes_without_a_word_is_never_failed_or_relaunched():
    job = Job().submit()
    while job.history.status is not State.PAUSED:
        job.see_gone(Seen(ABSENT, "1"))
        job.wait()
    assert "If it is lost, abort it" in job.detail
    assert (job.history.outcome, len(job.history.attempts)) == (None, 1)


@pytest.mark.parametrize(
    ("seen", "patience_s", "exit_"),
    [
        (Seen(ended(Exit.OUT_OF_WALLTIME), "1"), 0, Exit.OUT_OF_WALLTIME),
        (Seen(ended(Exit.OUT_OF_MEMORY), "1", ScriptOutcome(0)), 0, Exit.OUT_OF_MEMORY),
        (Seen(ended(Exit.SUCCESS), "1", ScriptOutcome(0), doubtful=True), 0, Exit.SUCCESS),
        (Seen(ended(Exit.NONZERO_EXIT), "1", ScriptOutcome(1, 0)), 0, Exit.SETUP_FAILED),
        (Seen(ABSENT, "1", ScriptOutcome(3)), 3, Exit.NONZERO_EXIT),
        (Seen(ABSENT, "1", ScriptOutcome(137)), 30, Exit.NONZERO_EXIT),
        (Seen(ABSENT, "1", ScriptOutcome(0, terminated=True)), 30, Exit.CANCELLED),
        (Seen(ended(Exit.NONZERO_EXIT)), 60, Exit.NONZERO_EXIT),
        (Seen(ended(Exit.SUCCESS)), 60, Exit.SUCCESS),
    ],
)
def test_one_account_of_the_end_waits_for_the_other(seen, patience_s, exit_):
    job = Job().submit()
    assert patience_s <= job.see_gone_until_judged(seen) <= 1.25 * patience_s
    assert exit_code_of(job.history.final_outcome).status == exit_


def test_outputs_are_retrieved_although_no_file_showed_that_the_job_started():
    job = Job(outputs=("a",)).submit()
    job.see_gone_until_judged(Seen(ended(Exit.SUCCESS)))
    assert job.step.verb is Verb.LOOK


def test_a_job_is_not_submitted_again_on_top_of_a_requeue():
    job = Job().submit()
    job.see_gone(Seen(ended(Exit.PREEMPTED), "1"))
    assert (job.history.status, job.detail) == (State.RESTARTING, "submitting it again: preempted")
    job.answer(Verb.CANCEL, Done("1"))
    job.answer(Verb.POLL, Seen(JobStatus(Phase.WAITING), "1"))
    assert job.history.open_attempt.number == 1
    job.answer(Verb.POLL, Seen(ended(Exit.CANCELLED), "1"))
    job.wait()
    assert (job.step.verb, job.step.job.attempt, job.step.with_inputs) == (Verb.UPLOAD, 2, False)


def test_a_node_that_failed_twice_is_avoided_unless_only_it_will_do():
    job = Job()
    job.lose_its_node("1")
    assert job.step.job.avoid == ()
    job.lose_its_node("2")
    assert job.step.job.avoid == ("n1",)
    job.submit("3").answer(Verb.POLL, Seen(JobStatus(Phase.NEVER_RUNNABLE, cause=TOO_LONG)))
    job.answer(Verb.CANCEL, Done("3"))
    job.answer(Verb.POLL, Seen(ABSENT))
    job.reopen()
    assert (job.step.job.attempt, job.step.job.avoid, job.history.spent.failures) == (4, (), 2)


def test_a_verdict_stands_when_the_controller_dies_right_after_it():
    job = Job(retry=RetryPolicy(max_failures=0)).submit()
    job.see_gone(Seen(ended(Exit.NODE_FAILURE), "1"))
    job.reopen(after=r.AttemptFailed)
    job.answer(Verb.CANCEL, Done("1"))
    job.answer(Verb.POLL, Seen(ABSENT, "1"))
    assert exit_code_of(job.history.final_outcome).status == Exit.NODE_FAILURE
    assert [a.decision.verdict for a in job.history.attempts] == [Verdict.OUT_OF_FAILURES]


def test_a_job_that_beat_its_abort_is_not_run_again_by_resume():
    job = Job(outputs=("a",)).submit()
    job.send(ABORT)
    job.answer(Verb.CANCEL, Done("1"))
    job.answer(Verb.POLL, Seen(ABSENT, "1", ScriptOutcome(0)))
    assert job.history.status is State.ABORTED
    job.reopen()
    job.answer(Verb.LOOK)
    job.answer(Verb.RETRIEVE)
    assert (job.history.status, len(job.history.attempts)) == (State.FINISHED, 1)


def test_an_adopted_job_s_scheduler_is_asked_at_once_whatever_its_files_say():
    job = Job().submit()
    job.answer(Verb.POLL, Seen(RUNNING, "1"))
    job.reopen()
    job.answer(Verb.POLL, Seen(None, "1"))
    assert job.step.hurry
    job.answer(Verb.POLL, Seen(RUNNING, "1"))
    assert not job.step.hurry


def test_queries_thin_out_with_age_and_only_a_lone_job_may_hurry_them():
    assert [pace.query_gap_s(5, age_s, None, alone=True) for age_s in (0, 300, 1e6)] == [5, 30, 120]
    assert [pace.query_gap_s(5, 300, 0, alone=alone) for alone in (True, False)] == [0.2, 5]


def test_a_job_that_a_signal_killed_is_not_said_to_have_failed_to_launch():
    job = Job().submit()
    killed = JobStatus(Phase.ENDED, cause=Exit.NONZERO_EXIT.because("138"), exit_status=138)
    while job.history.outcome is None:
        job.answer(Verb.POLL, Seen(ended(Exit.LAUNCH_FAILED)))
        job.answer(Verb.EXAMINE, Seen(killed))
        if job.history.outcome is None:
            job.wait()
    assert job.history.fatal.cause.exit_code == 138


def test_a_job_s_nodes_are_remembered_while_it_leaves_them():
    job = Job().submit()
    job.answer(Verb.POLL, Seen(JobStatus(Phase.RUNNING, nodes=("n1", "n2"))))
    job.answer(Verb.POLL, Seen(JobStatus(Phase.RUNNING, "COMPLETING", ("n1",))))
    job.answer(Verb.POLL, Seen(ended(Exit.SUCCESS), "1", ScriptOutcome(0)))
    assert job.history.attempts[-1].job.nodes == ("n1", "n2")


def test_outputs_that_stay_smaller_than_the_job_saw_them_fail_it():
    job = Job(outputs=("*.csv",)).submit()
    job.answer(Verb.POLL, Seen(ABSENT, "1", ScriptOutcome(0)))
    job.answer(Verb.LOOK, short := Done(short=("*.csv",), may_lag=True))
    while job.step is None:
        job.wait()
        job.answer(Verb.LOOK, short)
    job.answer(Verb.RETRIEVE)
    assert say(job.history.final_outcome.message) == (
        "less can be read of *.csv than the job wrote"
    )
