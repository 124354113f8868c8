"""What a sweep prints about its failures, and what it does about them."""

import os
import signal

import pytest

from runward import runs, tune
from tests.tune.kit import export, grid, mark, statuses, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")

TEN_FAILING_GROUPS = """
    import time

    from runward import tune
    from runward.train import DataParallelTrainer, FailureConfig, RunConfig, ScalingConfig

    def failing_fn(config):
        time.sleep(1)
        raise RuntimeError("I am failing")

    trainer = DataParallelTrainer(
        train_loop_per_worker=failing_fn, scaling_config=ScalingConfig(num_workers=4),
        run_config=RunConfig(failure_config=FailureConfig(fail_fast=False)))
    tune.Tuner(trainer, tune_config=tune.TuneConfig(num_samples=10)).fit()
"""


def failing_if(condition):
    def trial(config):
        if condition(**config):
            raise ValueError("no good")

    return trial


def test_forty_workers_that_fail_alike_print_one_traceback_in_thirty_lines(lab):
    printed = lab.python(TEN_FAILING_GROUPS).output
    assert len(printed.splitlines()) <= 30
    assert printed.count("Traceback") == printed.count('File "') == 1
    assert printed.count('raise RuntimeError("I am failing")') == 1
    assert "10 errored  ranks 0-3 raised RuntimeError: I am failing" in printed
    [run] = runs.find()
    assert f"see {run.path}/trial_00000/error.txt and 9 more" in printed
    errors = [path.read_text() for path in lab.storage.glob("*/trial_*/error.txt")]
    assert ["I am failing" in text for text in errors] == [True] * 10
    assert "ERRORED  0 of 10 trials finished" in lab.cli("wait", run.name, expect=1).output


def test_failures_that_differ_in_numbers_paths_or_addresses_are_one_group(lab, capsys):
    def trial(config):
        x = config["x"]
        if x < 3:
            raise OSError(f"{x / 7} GB short in /data/{'abc'[x]}.bin at {id(config) + x:#x}")
        if x < 5:
            raise KeyError("lr")

    results = sweep(trial, grid(x=range(6)))
    printed = capsys.readouterr().err
    assert printed.count("Traceback") == 2
    assert "3 errored  rank 0 raised OSError: 0.0 GB short in /data/a.bin" in printed
    assert "2 errored  rank 0 raised KeyError: 'lr'" in printed
    assert (results.num_errors, results.num_terminated) == (5, 1)
    assert "FINISHED  1 of 6 trials finished" in lab.cli("wait", "sweep").output


def test_a_failure_is_printed_when_first_seen(lab):
    program = lab.start_python("""
        from tests.tune.kit import grid, sweep, wait_for

        sweep(lambda config: 1 / config["x"] and wait_for("go"), grid(x=[0, 1]))
    """)
    program.wait_for("ZeroDivisionError")
    assert export()["status"] == "RUNNING"
    mark("go")
    assert program.wait(0).output.count("Traceback") == 1


def test_print_errors_0_prints_no_traceback_and_points_at_the_file(lab, monkeypatch, capsys):
    monkeypatch.setenv("RUNWARD_PRINT_ERRORS", "0")
    sweep(failing_if(lambda: True), num_samples=3)
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    assert 'File "' not in printed
    errors = lab.storage / "sweep/trial_00000/error.txt"
    assert str(errors) in printed
    assert "Traceback" in errors.read_text()


def test_a_trial_that_keeps_crashing_is_told_once_too(capsys):
    results = sweep(lambda config: os.kill(os.getpid(), signal.SIGKILL), num_samples=2)
    assert [error.worker_failures[0].signal for error in results.errors] == ["SIGKILL"] * 2
    assert capsys.readouterr().err.count("SIGKILL") == 2  # When first seen, and in the summary.


def test_fail_fast_aborts_the_rest_at_the_first_error(lab):
    def trial(config):
        mark("started")
        wait_for("started", 2)
        if config["x"] == 1:
            raise ValueError("no good")
        wait_for("never")

    results = sweep(
        tune.with_resources(trial, {"cpu": 0.1}),
        grid(x=range(10)),
        max_concurrent_trials=2,
        run={"failure_config": tune.FailureConfig(fail_fast=True)},
    )
    assert [result.status for result in results] == ["ABORTED", "ERRORED"]
    assert export()["status"] == "ERRORED"
    assert export()["detail"] == "trial_00001 failed, and fail_fast is set"
    assert not lab.processes()


def test_twenty_failures_alike_end_the_sweep_and_leave_the_rest_resumable(lab, capsys):
    sweep(failing_if(lambda x: x < 20), grid(x=range(25)), max_concurrent_trials=1)
    assert (export()["status"], statuses()) == ("ERRORED", ["ERRORED"] * 20)
    printed = capsys.readouterr().err
    assert "the first 20 trials all failed alike" in printed
    assert "fit() again with RunConfig(name='sweep')" in printed
    lab.cli("resume", "sweep")
    assert (export()["status"], statuses()) == ("FINISHED", ["ERRORED"] * 20 + ["FINISHED"] * 5)


def test_giving_up_can_be_turned_off():
    results = sweep(failing_if(lambda: True), num_samples=25, give_up_after=None)
    assert results.num_errors == 25


@pytest.mark.parametrize("odd_one", [lambda: None, lambda: {}["key"]])
def test_a_success_or_another_failure_among_the_first_keeps_the_sweep_going(odd_one):
    def trial(config):
        return odd_one() if config["x"] == 1 else 1 / 0

    assert len(sweep(trial, grid(x=range(8)), give_up_after=3)) == 8
    assert "ABORTED" not in statuses()


@pytest.mark.parametrize(
    ("space", "fails", "clue"),
    [
        (
            {**grid(batch_size=[32, 512], seed=range(6)), "lr": tune.uniform(0, 1)},
            lambda batch_size, **_: batch_size == 512,
            "all 6 have batch_size=512; no finished trial does",
        ),
        (grid(lr=[1, 2, 3, 4, 5]), lambda lr: lr > 2, "all 3 have lr>=3; no finished trial does"),
        (
            grid(opt=["sgd", "adam", "lamb"], seed=[0, 1]),
            lambda opt, seed: opt != "sgd",
            "all 4 have opt=adam or lamb; no finished trial does",
        ),
        (
            grid(amp=[False, True], opt=["sgd", "adam"], seed=[0, 1]),
            lambda amp, opt, seed: amp and opt == "adam",
            "both have amp=True and opt=adam; no finished trial does",
        ),
        (grid(seed=range(6)), lambda seed: seed % 2, ""),
    ],
)
def test_why_says_which_values_set_a_group_apart(lab, space, fails, clue):
    sweep(failing_if(fails), space, seed=0)
    told = lab.cli("why", "sweep").output
    [heading] = [line for line in told.splitlines() if " errored (" in line]
    assert heading.partition("): ")[2] == clue
    assert told.count("Traceback") == 1
    assert "RunConfig(name='sweep'). Errored trials are redone" in told
