"""Only what can succeed is retried."""

import os
import signal
import socket

import psutil
import pytest
from survival.kit import (
    await_gate,
    export,
    failures,
    fit,
    pid_in,
    records,
    release,
    start,
    start_gated,
    states,
    status,
    steps,
    worker_pids,
)

from support import eventually

LOST = "WORKER_LOST"


def once(statement, settings=""):
    return f"""
        class Flaky(Exception):
            pass

        def loop():
            if first_time("failed"):
                {statement}

        trainer(loop, workers=1, {settings}).fit()
        """


def test_a_lost_worker_restarts_from_the_last_checkpoint_until_the_budget_is_spent(lab):
    output = fit(
        lab,
        """
        def loop():
            save(saved() + 1)
            die() if rank() else wait_for("never")

        trainer(loop, max_failures=4).fit()
        """,
        expect=1,
    )
    assert steps() == [1, 2, 3, 4, 5]
    assert failures() == [(LOST, "restart")] * 4 + [(LOST, "out_of_failures")]
    assert "Restarting now (restart 4 of 4)." in output
    assert "Stopped after 4 restarts, all that FailureConfig(max_failures=...) allows." in output
    assert export()["exit_code"]["status"] == 210


def test_the_same_failure_three_times_stops_an_unlimited_budget_and_the_second_backs_off(lab):
    output = fit(lab, "trainer(die, workers=1, max_failures=-1).fit()", expect=1)
    assert failures() == [(LOST, "restart"), (LOST, "restart"), (LOST, "repeated")]
    assert "it failed this way 3 times with no progress between" in output
    assert "Restarting now (restart 1)." in output
    _, second, third = export()["attempts"]
    assert "Restarting in " in output
    assert records(lab, "AttemptFailed")[1]["decision"]["delay_s"] >= 0.75
    assert third["started_at"] > second["ended_at"]


def test_an_exception_is_not_retried_and_the_message_says_how_to_opt_in(lab):
    output = fit(lab, once("raise Flaky"), expect=1)
    assert failures() == [("EXCEPTION", "not_retried")]
    assert "FailureConfig(retry_on=[Flaky])" in output


def test_nor_is_an_exit_code(lab):
    output = fit(lab, once("sys.exit(7)", "retry_on=[8]"), expect=1)
    assert failures() == [("NONZERO_EXIT", "not_retried")]
    assert "FailureConfig(retry_on=[7])" in output


@pytest.mark.parametrize(
    ("statement", "settings"),
    [
        ("raise Flaky", "retry_on=[Flaky]"),
        ("raise ConnectionResetError", "retry_on=OSError"),
        ("raise Flaky('503')", "retry_on=lambda error: '503' in str(error)"),
        ("sys.exit(7)", "retry_on=[Flaky, 7]"),
        ("os._exit(7)", "retry_on=7"),
        ("raise RuntimeError('CUDA out of memory.')", "retry_on=[MemoryError]"),
        ("import errno; raise OSError(errno.ESTALE, 'Stale file handle')", ""),
        ("import errno; raise Flaky from OSError(errno.EIO, 'Input/output error')", ""),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", ""),
    ],
)
def test_what_is_retried(lab, statement, settings):
    fit(lab, once(statement, settings))
    assert [decision for _, decision in failures()] == ["restart"]


@pytest.mark.parametrize(
    ("statement", "settings"),
    [
        ("raise Flaky('404')", "retry_on=lambda error: '503' in str(error)"),
        ("raise Flaky", "retry_on=lambda error: 1 / 0"),
        ("raise RuntimeError('CUDA error: device-side assert triggered')", ""),
        ("raise ConnectionResetError('Connection closed by peer')", ""),
    ],
)
def test_what_is_not(lab, statement, settings):
    fit(lab, once(statement, settings), expect=1)
    assert failures() == [("EXCEPTION", "not_retried")]


def test_a_retried_exception_prints_its_traceback_once(lab):
    source = "def loop(): raise OSError('busy')\ntrainer(loop, retry_on=OSError).fit()"
    output = fit(lab, source, expect=1)
    assert output.count("in loop") == 1
    assert output.count("raised OSError: busy, as before.") == 2
    assert (lab.storage / "r" / "error.txt").read_text().count("=== attempt") == 3


@pytest.mark.parametrize(
    ("generation", "told"), [(1, "lost with its fork server"), (2, "agent was killed by SIGKILL")]
)
def test_losing_a_process_of_ours_is_losing_the_workers(lab, generation, told):
    controller = start_gated(lab)
    first = worker_pids()
    psutil.Process(first[0]).parents()[generation - 1].kill()
    await_gate(lab)
    assert not {process.pid for process in lab.processes()} & set(first)
    release(lab)
    assert told in controller.wait(0).output
    assert failures() == [(LOST, "restart")]
    assert steps() == [1, 2]


def test_a_group_that_cannot_start_backs_off_and_spends_nothing(lab):
    lab.write("import torch\nprint('started')", "train.py")
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        flags = ("--name", "r", "--master-port", port, "--max-restarts", 0)
        controller = lab.start_cli("run", *flags, "train.py")
        controller.wait_for(f"could not start: port {port}: Address already in use; trying again")
        assert status() == "SCHEDULING"
    assert "started" in controller.wait(0).output
    assert "RESCHEDULING" in states(lab)
    assert failures() == []


def test_a_validation_keeps_running_across_a_restart(lab):
    controller = start(
        lab,
        """
        def loop():
            if not saved():
                save(1, validation=True)
                wait_for("validating")
                die()
            mark("restarted")

        def validate(checkpoint):
            mark("validating")
            wait_for("restarted")
            return {"pid": os.getpid()}

        trainer(loop, validate=validate).fit()
        """,
    )
    pid = pid_in(lab, "validating")
    controller.wait(0)
    assert export()["checkpoints"][0]["metrics"]["pid"] == pid
    assert len(records(lab, "ValidationStarted")) == 1


def test_a_lost_validation_is_tried_again(lab):
    controller = start(
        lab,
        """
        def validate(checkpoint):
            if first_time("validating"):
                wait_for("never")
            return {"score": 1}

        trainer(lambda: save(1, validation=True), validate=validate).fit()
        """,
    )
    os.kill(pid_in(lab, "validating"), signal.SIGKILL)
    assert "was killed by SIGKILL; trying it again" in controller.wait(0).output
    assert export()["checkpoints"][0]["status"] == "VALIDATED"
    assert export()["validation_failures"] == []


def test_but_only_three_times(lab):
    fit(lab, "trainer(lambda: save(1, validation=True), validate=lambda _: die()).fit()")
    assert export()["checkpoints"][0]["status"] == "VALIDATION_FAILED"
    assert len(records(lab, "ValidationStarted")) == 3
    eventually(lambda: not lab.processes())
