"""Controllers in the background, and holding new attempts back."""

import os
import signal
import sys

import psutil
from survival.kit import (
    await_gate,
    export,
    fit,
    kill_controller,
    program,
    release,
    start_gated,
    status,
    steps,
    worker_pids,
)

from runward import runs
from support import eventually


def test_start_survives_a_logout(lab):
    script = lab.write(program("print(trainer(gated).start().name); wait_for('never')"))
    shell = lab.start(sys.executable, "-u", script)
    shell.wait_for("r\n")
    await_gate(lab)
    controller = psutil.Process(worker_pids()[0]).parents()[2]
    assert os.getsid(controller.pid) != shell.pid
    os.killpg(shell.pid, signal.SIGHUP)
    shell.wait(-signal.SIGHUP)
    release(lab)
    assert "FINISHED" in lab.cli("wait", "r").output
    assert runs.get("r").result().metrics == {"step": 2}
    eventually(lambda: not lab.processes())
    assert "r FINISHED" in (lab.storage / "r" / "controller.log").read_text()


def test_start_refuses_a_run_that_is_held(lab):
    start_gated(lab)
    assert "RunBusyError: r is already running" in fit(lab, "trainer(gated).start()", expect=1)


def test_resume_can_detach(lab):
    kill_controller(lab, start_gated(lab))
    assert "UNATTENDED" not in lab.cli("resume", "r", "--detach").output
    assert export()["attended"]
    release(lab)
    assert runs.get("r").wait() == "FINISHED"
    assert steps() == [1, 2]


def pause_and_lose_a_worker(lab):
    assert "RUNNING  attempt 1, 2 workers, pause requested" in lab.cli("pause", "r").output
    os.kill(worker_pids()[1], signal.SIGKILL)
    eventually(lambda: status() == "PAUSED")


def test_pause_holds_the_next_attempt_until_resume_and_fit_blocks_through_it(lab):
    controller = start_gated(lab)
    pause_and_lose_a_worker(lab)
    controller.wait_for("PAUSED: paused on request. Next: runward resume r")
    release(lab)
    assert "Next: runward resume r" in lab.cli("why", "r").output
    assert (len(export()["attempts"]), controller.process.poll()) == (1, None)
    assert "PAUSED" not in lab.cli("resume", "r").output
    controller.wait(0)
    assert steps() == [1, 2]


def test_a_request_has_taken_effect_when_it_returns(lab):
    start_gated(lab)
    run = runs.get("r")
    for _ in range(5):
        run.pause()
        assert export()["detail"].endswith("pause requested")
        run.resume()
        assert export()["detail"] == "attempt 1, 2 workers"


def test_workers_that_run_are_left_to_finish(lab):
    controller = start_gated(lab)
    lab.cli("pause", "r")
    release(lab)
    controller.wait(0)
    assert status() == "FINISHED"


def test_a_paused_run_stays_paused_without_its_controller_and_can_be_resumed(lab):
    controller = start_gated(lab)
    pause_and_lose_a_worker(lab)
    kill_controller(lab, controller)
    assert (status(), export()["attended"]) == ("PAUSED", False)
    lab.cli("wait", "r", expect=3)
    release(lab)
    lab.cli("resume", "r")
    assert steps() == [1, 2]


def test_a_paused_run_can_be_aborted(lab):
    controller = start_gated(lab)
    pause_and_lose_a_worker(lab)
    assert "ABORTED" in lab.cli("abort", "r").output
    assert "TrainingFailedError" in controller.wait(1).output
