"""Aborting and pausing a sweep."""

import signal

import pytest

from runward import tune
from support import eventually
from tests.tune.kit import export, mark, marks, save, statuses, tuner, wait_for

FOUR_TRIALS = """
    from runward import tune
    from tests.tune.kit import mark, sweep, wait_for

    def trial(config):
        mark("started")
        wait_for("go")

    sweep(tune.with_resources(trial, {"cpu": 0.1}), num_samples=4, max_concurrent_trials=2)
"""


@pytest.fixture
def program(lab):
    """A sweep in which two trials wait for "go", and two more for their turn."""
    program = lab.start_python(FOUR_TRIALS)
    wait_for("started", 2)
    return program


@pytest.mark.parametrize("how", ["abort", "Ctrl-C"])
def test_an_abort_stops_every_trial_and_the_sweep_can_go_on(lab, program, how):
    if how == "abort":
        assert "ABORTED" in lab.cli("abort", "sweep").output
    else:
        program.process.send_signal(signal.SIGINT)
    printed = program.wait().output
    assert ("TrainingFailedError" if how == "abort" else "KeyboardInterrupt") in printed
    assert "runward resume sweep" in printed
    assert (export()["status"], statuses()) == ("ABORTED", ["ABORTED"] * 2)
    assert not lab.processes()
    lab.cli("wait", "sweep", expect=130)
    mark("go")
    lab.cli("resume", "sweep")
    assert statuses() == ["FINISHED"] * 4


def test_a_sweep_with_no_controller_can_be_aborted(lab, program):
    program.process.kill()
    program.wait()
    lab.cli("wait", "sweep", expect=3)
    lab.cli("abort", "sweep")
    assert (export()["status"], statuses()) == ("ABORTED", ["ABORTED"] * 2)
    assert len(marks("started")) == 2


def test_aborting_one_trial_leaves_the_others(lab, program):
    lab.cli("abort", "sweep/trial_00001")
    mark("go")
    program.wait(0)
    assert statuses() == ["FINISHED", "ABORTED", "FINISHED", "FINISHED"]
    assert export()["status"] == "FINISHED"


def test_a_pause_lets_running_trials_end_and_starts_no_more(lab, program):
    lab.cli("pause", "sweep")
    eventually(lambda: "pause requested" in export()["detail"])
    assert export()["status"] == "RUNNING"
    mark("go")
    program.wait_for("PAUSED")
    assert (export()["status"], statuses()) == ("PAUSED", ["FINISHED"] * 2)
    lab.cli("resume", "sweep")
    program.wait(0)
    assert statuses() == ["FINISHED"] * 4


def test_a_search_that_is_slow_holds_up_no_running_trial_and_no_request(lab):
    def propose(_):
        mark("proposing")
        if len(marks("proposing")) == 2:
            wait_for("go")

    def trial(_):
        wait_for("proposing", 2)
        save({})

    space = {"x": tune.sample_from(propose)}
    run = tuner(trial, space, num_samples=2).start()
    eventually(lambda: statuses() == ["FINISHED"])
    run.pause()
    mark("go")
    eventually(lambda: run.status == "PAUSED")
    run.resume()
    assert (run.wait(), statuses()) == ("FINISHED", ["FINISHED"] * 2)
