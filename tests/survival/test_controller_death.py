"""The controller can die: nothing is left running, and the run carries on from its folder."""

import json
import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from survival.kit import (
    await_gate,
    export,
    failures,
    fit,
    kill_controller,
    pid_in,
    records,
    release,
    start,
    start_gated,
    status,
    steps,
    worker_pids,
)

from runward._store.journal.segments import read_journal
from support import eventually, is_alive

WITH_STUBBORN_CHILDREN = """
    def stubborn(name):
        script = f"trap '' TERM HUP; sleep 3600 & echo $! > {name}.part; mv {name}.part {name}"
        subprocess.run(["sh", "-c", script], start_new_session=True)

    def loop():
        save(1, validation=True)
        stubborn(f"of-rank-{rank()}")
        wait_for("never")

    def validate(checkpoint):
        stubborn("of-validation")
        wait_for("never")

    trainer(loop, validate=validate).fit()
    """


def grandchildren(lab):
    return [pid_in(lab, name) for name in ("of-rank-0", "of-rank-1", "of-validation")]


def test_after_kill_9_nothing_survives_and_the_run_is_unattended(lab):
    controller = start(lab, WITH_STUBBORN_CHILDREN)
    pids = grandchildren(lab)
    kill_controller(lab, controller)
    assert not any(map(is_alive, pids))
    run = lab.export("r")
    assert (run["status"], run["attended"], run["exit_code"]) == ("UNATTENDED", False, None)
    assert "UNATTENDED" in lab.cli("wait", "r", expect=3).output
    assert "Next: runward resume r" in lab.cli("why", "r").output


@pytest.mark.parametrize("signals_sent", [0, 4])
def test_nothing_survives_an_agent_that_is_killed_while_it_ends(lab, monkeypatch, signals_sent):
    """Ray does that to it, when the driver dies."""
    source = f"""
        import itertools, signal, sys

        def hear(event, _, sent=itertools.count()):
            if event == "os.kill" and next(sent) == {signals_sent}:
                signal.raise_signal(signal.SIGKILL)

        if "runward._agent.main" in " ".join(sys.orig_argv):
            sys.addaudithook(hear)
        """
    monkeypatch.setenv("PYTHONPATH", str(lab.write(source, "sitecustomize.py").parent), os.pathsep)
    controller = start(lab, WITH_STUBBORN_CHILDREN)
    pids = grandchildren(lab)
    kill_controller(lab, controller)
    assert not any(map(is_alive, pids))


def test_nothing_survives_a_fork_server_that_hangs(lab):
    controller = start(lab, WITH_STUBBORN_CHILDREN)
    pids = grandchildren(lab)
    psutil.Process(worker_pids()[0]).parent().suspend()
    kill_controller(lab, controller)
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("a_successor_dies_too", [False, True])
def test_abort_works_with_no_controller_and_ends_what_outlived_it(lab, a_successor_dies_too):
    controller = start(lab, WITH_STUBBORN_CHILDREN)
    pids = grandchildren(lab)
    ours = [process for process in lab.processes() if process.pid not in pids]
    for act in (psutil.Process.suspend, psutil.Process.kill):  # None gets to clean up.
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                act(process)
    controller.wait()
    assert all(map(is_alive, pids))
    if a_successor_dies_too:
        source = """
            from runward import runs
            from runward._controller import main
            main.control = lambda *_: die()
            runs.get("r").resume()
            """
        fit(lab, source, expect=-signal.SIGKILL)
    assert "ABORTED" in lab.cli("abort", "r").output
    left = {process.pid for process in lab.processes()}
    # ABORTED is the last thing that its controller writes, so that one alone may still be exiting.
    assert left <= {read_journal(lab.storage / "r/journal").holder.pid}
    eventually(lambda: not lab.processes())
    assert export()["checkpoints"][0]["status"] == "PENDING_VALIDATION"
    lab.cli("wait", "r", expect=130)


def test_resume_needs_only_the_folder_even_if_it_has_moved(lab, monkeypatch):
    kill_controller(lab, start_gated(lab))
    (lab.path / "main.py").unlink()
    moved = shutil.move(lab.storage / "r", lab.path / "moved")
    monkeypatch.chdir("/")
    resumed = lab.start_cli("resume", moved)
    pid_in(lab, "waiting-0")
    assert resumed.process.poll() is None
    release(lab)
    assert resumed.wait(0).output.splitlines()[:2] == [
        "runward: starting moved again, on 2 workers",
        "runward: continuing moved from checkpoint_000000 (report 1)",
    ]
    run = lab.export(moved)
    assert [checkpoint["metrics"]["step"] for checkpoint in run["checkpoints"]] == [1, 2]
    assert [attempt["checkpoint"] for attempt in run["attempts"]] == [None, "checkpoint_000000"]


def test_fixing_a_bug_and_running_again_continues_with_the_new_code(lab):
    source = """
        def loop():
            for step in range(saved() + 1, 5):
                save(step, ratio=1 / ({}))

        trainer(loop).fit()
        """
    fit(lab, source.format("step - 3"), expect=1)
    assert "fit() again with RunConfig(name='r')" in lab.cli("why", "r").output
    assert "ZeroDivisionError" in lab.cli("resume", "r", expect=1).output
    output = fit(lab, source.format("step"))
    assert output.splitlines()[1] == "runward: continuing r from checkpoint_000001 (report 2)"
    assert steps() == [1, 2, 3, 4]
    kept = sorted(path.suffix for path in (lab.storage / "r" / "code").iterdir())
    assert kept == [".pickle", ".source", ".source"]


def test_pending_validations_are_redone_and_retention_ends_as_if_nothing_had_happened(lab):
    controller = start(
        lab,
        """
        def loop():
            mark(f"trained-{rank()}")
            for step in range(1, 7):
                save(step, validation=True)

        def validate(checkpoint):
            if step_of(checkpoint) == 3:
                mark("validating")
                wait_for("go")
            return {"score": [0, 5, 9, 1, 8, 2, 3][step_of(checkpoint)]}

        trainer(loop, validate=validate, keep=2).fit()
        """,
    )
    pid_in(lab, "validating")
    eventually(lambda: export()["detail"] == "workers done, 4 validations pending")
    kill_controller(lab, controller)
    release(lab)
    lab.cli("resume", "r")
    assert steps() == [2, 4, 6]
    assert len(list((lab.storage / "r" / "checkpoints").iterdir())) == 3
    assert len(export()["attempts"]) == 1


def test_a_checkpoint_that_the_journal_missed_is_adopted(lab):
    source = """
        def loop():
            if saved() < 2:
                gated()
                mark("saved")
                wait_for("never")

        trainer(loop).fit()
        """
    controller = start_gated(lab, source)
    os.kill(controller.pid, signal.SIGSTOP)
    release(lab)
    pid_in(lab, "saved")
    kill_controller(lab, controller)
    assert steps() == [1]
    assert "from checkpoint_000001" in lab.cli("resume", "r").output.splitlines()[1]
    assert steps() == [1, 2]


def test_the_budget_outlives_the_controller(lab):
    controller = start_gated(lab, "trainer(gated, max_failures=1).fit()")
    os.kill(worker_pids()[0], signal.SIGKILL)
    eventually(lambda: len(records(lab, "WorkersReady")) == 2)
    await_gate(lab)
    kill_controller(lab, controller)
    resumed = lab.start_cli("resume", "r")
    await_gate(lab)
    os.kill(worker_pids()[0], signal.SIGKILL)
    resumed.wait(1)
    assert failures()[-1] == ("WORKER_LOST", "out_of_failures")


def test_resuming_a_finished_run_changes_nothing(lab):
    fit(lab, "trainer(lambda: save(1)).fit()")
    before = export()
    assert "FINISHED" in lab.cli("resume", "r").output
    assert "FINISHED" in lab.cli("abort", "r").output
    assert export() == before


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [("python", "2.7", "pickled by Python 2.7"), ("cwd", "/no/such", "/no/such, is gone")],
)
def test_a_resume_that_could_not_work_is_refused(lab, field, value, complaint):
    kill_controller(lab, start_gated(lab))
    journal = lab.storage / "r" / "journal" / "000001.jsonl"
    header, opened, *rest = journal.read_text().splitlines(keepends=True)
    entry = json.loads(opened)
    entry["record"]["spec"]["origin"][field] = value
    journal.write_text("".join([header, json.dumps(entry) + "\n", *rest]))
    for flags in ([], ["--detach"]):
        assert complaint in lab.cli("resume", "r", *flags, expect=1).output
    assert status() == "UNATTENDED"
