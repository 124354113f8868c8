from collections import deque
from random import Random

import pytest
from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.machines import machine_for
from runward._core.opening import open_tree
from runward._core.retry import PLACEMENT_BACKOFF
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import Failure
from runward._model.retry import Decision, Spent, Verdict
from runward._model.spec import Resources, TrialSpec
from runward._model.states import TERMINAL, State
from runward._present.reasons import exit_code_of
from tests.core.kit import ABORT, BUG, detail_of, sweep


def trial_name(index):
    return f"trial_{index:05d}"


class Sweep:
    """A sweep with unlimited room, whose trials run until they are ended or stopped."""

    def __init__(self, planned, *, configs=100, **settings):
        self.now, self._tree, self._events = 0.0, RunTree(), deque()
        self._spec, self._configs, self._told = sweep(planned, **settings), configs, 0
        self.reopen()

    @property
    def history(self):
        return self._tree.root

    @property
    def states(self):
        return [trial.state for trial in self._tree.trials.values()]

    @property
    def detail(self):
        return detail_of(self._tree)

    def reopen(self):
        self._machines = {}
        for name, opened in list(open_tree(self._tree, self._spec)):
            self._open(name, opened)
        self.send(e.Admitted())

    def send(self, *events, to=r.ROOT):
        self._events += [(to, event) for event in events]
        while self._events:
            name, event = self._events.popleft()
            for output in self._machines[name].handle(event, self.now):
                self._follow(name, output)
            if not self._events and self._machines[r.ROOT].wants_room:
                self._events.append((r.ROOT, e.RoomFound()))

    def wait(self, seconds):
        self.now += seconds
        for name, machine in list(self._machines.items()):
            if machine.deadline <= self.now:
                self.send(e.Tick(), to=name)

    def hear(self, index, *news):
        self._tell(trial_name(index), *news)
        self.send()

    def finish(self, index):
        self.hear(index, r.AttemptEnded(returned=True), e.GroupEnded())

    def fail(self, index, fault=BUG):
        failed = r.AttemptFailed(Failure((fault,)), Decision(Verdict.NOT_RETRIED, Spent()))
        self.hear(index, failed, r.AttemptEnded(), e.GroupEnded())

    def exhaust_placement(self, index):
        for _ in range(PLACEMENT_BACKOFF.tries):
            self.hear(index, r.AttemptEnded(), e.GroupEnded("no more processes"))
            self.wait(PLACEMENT_BACKOFF.max_s)

    def _open(self, name, opened):
        self._tree.apply(r.Entry(name, self.now, opened))
        self._machines[name] = machine_for(self._tree, name, Random(0))
        self._events.append((name, e.Surveyed(e.StoredState())))

    def _tell(self, name, *news):
        for item in news:
            self._told += 1
            self._events.append((name, e.FromGroup(self._told, item)))

    def _follow(self, name, output):
        match output:
            case i.ProposeChild(index):
                spec = TrialSpec(index, {}, b"", Resources()) if index < self._configs else None
                self._events.append((name, e.ChildProposed(spec)))
            case i.OpenChild(trial, role, spec):
                self._open(trial, r.Opened(spec, parent=name, role=role))
            case i.TellResult():
                self._events.append((name, e.ResultTold()))
            case i.Post(trial, event):
                self._events.append((trial, event))
            case i.Tidy():
                self._events.append((name, e.Tidied()))
            case i.StartGroup(attempt=attempt):
                self._tell(name, r.AttemptStarted(attempt))
            case i.StopGroup():
                self._tell(name, r.AttemptEnded(), e.GroupEnded())
            case r.Moved(state) if name != r.ROOT and state in {*TERMINAL, State.PAUSED}:
                self._events.append((r.ROOT, e.ChildSettled(name)))


def test_no_more_trials_run_than_max_concurrent():
    trials = Sweep(10, max_concurrent=2)
    trials.finish(0)
    trials.fail(1)
    assert trials.detail == "10 trials: 1 finished, 1 errored, 2 running, 6 waiting"


def test_one_success_finishes_a_sweep_once_all_its_trials_have_ended():
    trials = Sweep(2)
    trials.finish(0)
    assert trials.history.status is State.RUNNING
    trials.fail(1)
    assert (trials.history.status, trials.detail) == (State.FINISHED, "1 of 2 trials finished")


def test_a_sweep_with_no_success_is_errored():
    trials = Sweep(1)
    trials.fail(0)
    assert exit_code_of(trials.history.final_outcome) == Exit.TRIALS_FAILED.because(
        "0 of 1 trial finished"
    )


def test_a_sweep_ends_when_its_searcher_runs_out():
    trials = Sweep(None, configs=1)
    trials.finish(0)
    assert trials.detail == "1 of 1 trial finished; the searcher has no more to try"


def test_fail_fast_aborts_the_rest():
    trials = Sweep(5, max_concurrent=2, fail_fast=True)
    trials.fail(1)
    assert trials.states == [State.ABORTED, State.ERRORED]
    assert trials.history.status is State.ERRORED
    assert trials.detail == "trial_00001 failed, and fail_fast is set"


def test_a_sweep_whose_first_trials_all_fail_alike_gives_up_and_can_be_resumed():
    trials = Sweep(5, max_concurrent=2, give_up_after=2)
    trials.fail(0, replace(BUG, message="bad shape 3"))
    trials.fail(1, replace(BUG, message="bad shape 512"))
    assert trials.history.status is State.ERRORED
    assert trials.detail == "the first 2 trials all failed alike"
    trials.reopen()
    assert trials.detail == "5 trials: 2 errored, 2 running, 1 waiting"


@pytest.mark.parametrize(
    ("give_up_after", "second", "success"),
    [(2, replace(BUG, exception="KeyError"), False), (2, BUG, True), (None, BUG, False)],
)
def test_otherwise_it_goes_on(give_up_after, second, success):
    trials = Sweep(5, give_up_after=give_up_after)
    if success:
        trials.finish(2)
    trials.fail(0)
    trials.fail(1, second)
    assert trials.history.state is State.RUNNING


@pytest.mark.parametrize("settings", [{"max_concurrent": 2}, {"configs": 2}])
def test_the_time_budget_stops_running_trials_as_finished(settings):
    trials = Sweep(None, time_budget_s=60.0, **settings)
    trials.wait(60)
    assert trials.states == [State.FINISHED] * 2
    assert trials.detail == "2 of 2 trials finished; the time budget of 60 s is spent"


def test_the_time_budget_counts_what_a_killed_controller_spent():
    trials = Sweep(None, max_concurrent=1, time_budget_s=60.0)
    trials.wait(50)
    trials.finish(0)
    trials.now += 1000
    trials.reopen()
    trials.wait(9)
    assert trials.history.status is State.RUNNING
    trials.wait(1)
    assert trials.history.status is State.FINISHED


def test_abort_reaches_every_trial_and_creates_no_more():
    trials = Sweep(5, max_concurrent=2)
    trials.send(ABORT)
    assert (trials.history.status, trials.states) == (State.ABORTED, [State.ABORTED] * 2)


def test_a_searcher_that_raises_ends_the_sweep_with_its_error():
    trials = Sweep(1)
    trials.send(e.FailedOutright(BUG))
    assert (trials.history.fatal.cause, trials.states) == (BUG, [State.ABORTED])


def test_a_paused_sweep_lets_its_trials_end_and_starts_no_more():
    trials = Sweep(2, max_concurrent=1)
    trials.send(e.PauseRequested())
    assert trials.detail == "2 trials: 1 running, 1 waiting, pause requested"
    trials.finish(0)
    assert (trials.history.status, trials.states) == (State.PAUSED, [State.FINISHED])
    trials.send(e.ResumeRequested())
    assert trials.detail == "2 trials: 1 finished, 1 running"


@pytest.mark.parametrize("resumes", [1, 2])
def test_a_trial_that_cannot_start_pauses_the_sweep_until_resume(resumes):
    trials = Sweep(2, max_concurrent=1)
    trials.exhaust_placement(0)
    assert trials.history.status is State.PAUSED
    assert trials.detail == "could not start in 6 tries: no more processes"
    trials.send(*[e.ResumeRequested()] * resumes)
    assert (trials.history.status, trials.states) == (State.RUNNING, [State.SCHEDULING])


def test_aborting_the_trial_that_paused_a_sweep_lets_it_go_on():
    trials = Sweep(2, max_concurrent=1)
    trials.exhaust_placement(0)
    trials.send(ABORT, to=trial_name(0))
    assert trials.detail == "2 trials: 1 aborted, 1 running"
