import os
import signal
import sys
import time
from pathlib import Path

import pytest

from runward import runs, train
from runward.backends import Local
from support import eventually, is_alive
from tests.train.kit import (
    fit,
    is_open,
    open_gate,
    pass_gate,
    rank,
    saved,
    start,
    start_stubborn_child,
    statuses,
)

STUBBORN_RUN = """
    import os, signal, sys, time
    from runward import train
    from runward.backends import Local
    from tests.train.kit import *

    def resist(name):
        signal.signal(signal.SIGTERM, lambda *_: open_gate(f"{name}-terminated"))
        child = start_stubborn_child(f"{name}-child")
        open_gate(name, f"{os.getpid()} {child}")
        time.sleep(600)

    def loop():
        if not is_open("resumed"):
            for _ in range(2):
                train.report({}, saved(), validation=True)
            resist(f"rank{rank()}")

    def validate(checkpoint):
        return {} if is_open("resumed") else resist("validation")

    fit(loop, 2, validate=validate, backend=Local(grace_period_s=float(sys.argv[1])))
"""
STUBBORN = ("rank0", "rank1", "validation")


def stubborn_pids():
    return [int(pid) for name in STUBBORN for pid in pass_gate(name).split()]


@pytest.mark.parametrize(("how", "status"), [("done", "FINISHED"), ("failed", "ERRORED")])
def test_the_outcome_is_held_back_until_validations_settle(how, status):
    def loop():
        for _ in range(2):
            train.report({}, saved(), validation=True)
        if how == "failed":
            raise ValueError

    run = start(loop, 2, validate=lambda _: {"gate": pass_gate("validate")})
    eventually(lambda: run.export()["detail"] == f"workers {how}, 2 validations pending")
    export = run.export()
    assert (export["status"], export["exit_code"], export["attended"]) == ("RUNNING", None, True)
    assert not any(is_alive(worker["pid"]) for worker in export["attempts"][0]["workers"])
    assert "SHUTTING_DOWN" in Path(run.path, "controller.log").read_text()
    open_gate("validate")
    assert eventually(lambda: (now := run.status) != "RUNNING" and now) == status
    assert statuses(run) == ["VALIDATED"] * 2
    assert [m for _, m in train.Result.from_path(run.path).best_checkpoints] == [{"gate": ""}] * 2


def test_finished_means_that_descendants_are_gone():
    run = start(lambda: start_stubborn_child(f"child{rank()}"), 2, backend=Local(grace_period_s=1))
    children = [int(pass_gate(f"child{r}")) for r in range(2)]
    eventually(lambda: run.status == "FINISHED")
    assert not any(map(is_alive, children))


@pytest.mark.parametrize("by", ["Ctrl-C", "the CLI"])
def test_abort_stops_everything_before_it_says_so(lab, by):
    program = lab.start_python(STUBBORN_RUN, 1)
    pids, run = stubborn_pids(), runs.get("run")
    if by == "Ctrl-C":
        os.killpg(program.pid, signal.SIGINT)
    else:
        abort = lab.start_cli("abort", "run")
    assert eventually(lambda: (now := run.status) != "RUNNING" and now) == "ABORTED"
    assert not any(map(is_alive, pids))
    assert statuses(run) == ["PENDING_VALIDATION"] * 2

    program.wait(-signal.SIGINT if by == "Ctrl-C" else 1)
    raised = "KeyboardInterrupt" if by == "Ctrl-C" else "runward.train.TrainingFailedError: run AB"
    assert program.output.splitlines()[-1].startswith(raised)
    assert program.output.count("runward: validating") == 1
    assert "runward resume run" in program.output
    if by == "the CLI":
        assert "ABORTED" in abort.wait(0).output
    assert lab.processes() == []


def test_a_second_ctrl_c_skips_the_grace_period_and_resume_validates_what_was_cancelled(lab):
    program = lab.start_python(STUBBORN_RUN, 500)
    pids, run = stubborn_pids(), runs.get("run")
    os.killpg(program.pid, signal.SIGINT)
    for name in STUBBORN:
        pass_gate(f"{name}-terminated")
    export = run.export()
    assert (export["status"], export["detail"]) == ("RUNNING", "aborting, 2 validations pending")
    assert all(map(is_alive, pids))
    os.killpg(program.pid, signal.SIGINT)
    program.wait(-signal.SIGINT)
    assert run.status == "ABORTED"
    assert lab.processes() == []

    open_gate("resumed")
    lab.cli("resume", "run")
    assert statuses(run) == ["VALIDATED"] * 2


def test_the_default_grace_period_lets_a_worker_clean_up():
    def loop():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            open_gate("running")
            time.sleep(600)
        finally:
            open_gate("cleaned")

    run = start(loop)
    pass_gate("running")
    run.abort()
    assert is_open("cleaned")
    assert run.status == "ABORTED"
    assert Local().grace_period_s == 5


def test_abort_while_validations_drain_overrules_success():
    run = start(
        lambda: train.report({}, saved(), validation=True), validate=lambda _: time.sleep(600)
    )
    eventually(lambda: run.export()["detail"] == "workers done, 1 validation pending")
    run.abort()
    assert (run.status, statuses(run)) == ("ABORTED", ["PENDING_VALIDATION"])
    assert run.result().error.exit_code.name == "ABORTED"


def test_a_run_whose_controller_is_killed_is_unattended_and_leaves_nothing(lab):
    program = lab.start_python(STUBBORN_RUN, 0.2)
    stubborn_pids()
    program.process.kill()
    program.wait()
    assert runs.get("run").status == "UNATTENDED"
    lab.cli("wait", "run", expect=3)
    eventually(lambda: lab.processes() == [])


def test_a_name_that_is_running_is_refused():
    run = start(lambda: pass_gate("end") or "first")
    with pytest.raises(RuntimeError, match="run"):
        fit(lambda: "second")
    open_gate("end")
    assert run.result().return_value == "first"
