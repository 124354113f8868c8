"""What a job does on every scheduler, here or over SSH."""

import json
import os
import signal
import sys

import pytest

from jobs.desk import ABORTED, FINISHED, gated, written_by_others
from support import eventually

AWKWARD = ["it's", '"a b"', "$(touch hacked)", "`touch hacked`", "%j 100%", "a\n#$ -q b", "-n", ""]


@pytest.fixture
def careless_umask(desk):
    previous = os.umask(0)
    yield
    os.umask(previous)


@pytest.mark.usefixtures("careless_umask")
def test_a_script_from_windows_gets_its_inputs_and_gives_its_outputs(desk):
    desk.write("data/in.txt", "payload").chmod(0o666)
    lines = [
        "\ufeff#!/bin/bash",
        "#SBATCH --time=5",
        "#$ -l h_rt=300",
        "umask 022; echo to-stdout $GREETING; echo to-stderr >&2",
        "mkdir results; tr a-z A-Z <data/in.txt >results/out.txt; ln -s gone results/latest",
        "touch a.csv b.csv unwanted",
        "",
    ]
    wanted = ("results", "*.csv", "a.csv", "absent*")
    options = ["--input=data", "--setup=export GREETING=hello", *(f"--output={w}" for w in wanted)]
    output = desk.submit("\r\n".join(lines).encode(), *options).wait(0).output

    assert desk.ending() == FINISHED
    assert "to-stdout hello\nto-stderr\n" in output
    assert "the job left no absent*" in output
    assert desk.cli("logs", "job").output == "to-stdout hello\nto-stderr\n"
    outputs = desk.storage / "job/outputs"
    assert sorted(path.name for path in outputs.iterdir()) == ["a.csv", "b.csv", "results"]
    assert (outputs / "results/out.txt").read_text() == "PAYLOAD"
    assert desk.queue() == []
    assert desk.recorded_exit(desk.job_id()) == 0
    assert written_by_others(desk.storage) == []
    assert "differs from this one in its script" in desk.submit("true").wait(2).output


def test_a_failure_is_told_once_and_the_schedulers_record_agrees(desk):
    output = (
        desk.submit("echo partial >out; echo last words; exit 7", "--output=out").wait(1).output
    )

    assert desk.ending() == ("ERRORED", "NONZERO_EXIT")
    assert "exited with status 7" in output
    assert "last words" in desk.cli("why", "job").output
    assert (desk.storage / "job/outputs/out").read_text() == "partial\n"
    assert [desk.recorded_exit(job["id"]) for job in desk.jobs()] == [7]


def test_a_failed_set_up_line_is_named_and_the_script_never_runs(desk):
    desk.python(f"""
        from runward.jobs import Job, JobFailedError

        try:
            setup = ["true", "modul load cuda", "true"]
            Job(["touch", "{desk.path}/ran"], backend="here", name="job", setup=setup).run()
        except JobFailedError as error:
            open("error", "w").write(str(error))
    """)

    assert desk.ending() == ("ERRORED", "SETUP_FAILED")
    assert "'modul load cuda' failed with status 127" in "".join(desk.lines("error"))
    assert "modul: command not found" in desk.cli("why", "job").output
    assert not (desk.path / "ran").exists()
    assert desk.recorded_exit(desk.job_id()) == 127


def test_names_paths_and_arguments_stay_text(desk):
    odd = '-it\'s "a" $(touch hacked) `id` %j'
    desk.storage = desk.path / f"{odd}\nruns"
    if desk.host:
        desk.configure(workdir=f"{odd}\njobs")
    if desk.scheduler == "sge":
        assert "line break in its path: set the cluster's workdir" in desk.submit("").wait(1).output
        desk.configure(workdir=odd)
    desk.write(f"{odd}\nin", "payload")
    program = (
        "import json, shutil, sys; json.dump(sys.argv[1:], open('args', 'w'));"
        "shutil.copy(sys.argv[1], sys.argv[2])"
    )
    words = [f"{odd}\nin", f"{odd}\nout", *AWKWARD]
    name = odd.lstrip("-")
    desk.python(f"""
        from runward.jobs import Job

        Job(
            {[sys.executable, "-c", program, *words]!r}, backend="here", name={name!r},
            inputs=[{words[0]!r}], outputs=["args", {words[1].replace("%j", "*")!r}],
        ).run()
    """)

    outputs = desk.storage / name / "outputs"
    assert json.loads((outputs / "args").read_text()) == words
    assert (outputs / words[1]).read_text() == "payload"
    assert list((desk.sandbox.home if desk.sandbox else desk.path).rglob("hacked")) == []


@pytest.mark.parametrize("where", ["slurm", "sge", "ssh"])
def test_the_scripts_own_output_error_and_directory_are_obeyed(where, request):
    desk = request.getfixturevalue(f"on_{where}")
    desk.write("sub dir/kept.err", "from an earlier job\n")
    program = desk.submit(
        """
        #SBATCH -J mine --chdir="$desk/sub dir" --open-mode=append
        #SBATCH -o logs/%x.o%j -e kept.err
        #$ -N mine -wd "$desk/sub dir"
        #$ -o logs/ -e kept.err
        echo out; echo err >&2; echo $SLURM_JOB_NAME$JOB_NAME $PWD >where
        """,
        "--output=where",
    ).wait(0)

    assert desk.lines(f"sub dir/logs/mine.o{desk.job_id()}") == ["out"]
    assert desk.lines("sub dir/kept.err") == ["from an earlier job", "err"]
    assert desk.lines("runs/job/outputs/where") == [f"mine {desk.path}/sub dir"]
    assert sorted(desk.cli("logs", "job").output.split()) == ["err", "out"]
    assert "earlier" not in program.output


def test_a_job_outlives_each_way_of_losing_its_controller(desk):
    controller = desk.submit(gated())
    controller.wait_for("begun")
    for number, adopt in (
        (signal.SIGTERM, lambda: desk.start_cli("resume", "job")),
        (signal.SIGHUP, lambda: desk.submit(gated())),
        (signal.SIGKILL, None),
    ):
        desk.until("RUNNING")
        controller.process.send_signal(number)
        controller.wait()
        assert json.loads(desk.cli("status", "job", "--json").output)["status"] == "UNATTENDED"
        if adopt:
            before, controller = desk.export()["updated_at"], adopt()
            eventually(lambda before=before: desk.export()["updated_at"] > before)

    desk.release()
    eventually(lambda: not desk.queue())
    desk.cli("resume", "job")
    assert desk.ending() == FINISHED
    assert desk.lines("starts") == ["1"]
    assert desk.cli("logs", "job").output == "begun\ndone\n"


def test_logs_follow_a_detached_job_to_its_end(desk):
    assert desk.submit(gated(), "--detach").wait(0).output == "job\n"
    follower = desk.start_cli("logs", "-f", "job")
    follower.wait_for("begun")
    desk.release()

    assert follower.wait(0).output == "begun\ndone\n"
    assert desk.ending() == FINISHED


def test_aborted_comes_after_the_job_has_left_the_queue(desk):
    stubborn = gated("trap 'sleep 1; exit' TERM")
    controller = desk.submit(stubborn)
    desk.wait_for_starts(1)
    controller.process.send_signal(signal.SIGINT)
    desk.until("ABORTED")
    assert desk.queue() == []
    controller.wait(130)

    controller = desk.start_cli("resume", "job")
    desk.wait_for_starts(2)
    controller.process.kill()
    controller.wait()
    desk.cli("abort", "job")
    assert desk.queue() == []
    assert desk.ending() == ABORTED
    assert desk.lines("starts") == ["1", "2"]


def test_a_cancel_by_somebody_else_is_no_success_whatever_the_script_says(desk):
    controller = desk.submit(gated("trap 'exit 0' TERM"))
    desk.wait_for_starts()
    desk.cancel(desk.job_id())

    controller.wait(1)
    assert desk.ending() == ("ERRORED", "CANCELLED")
    assert "begun" in desk.cli("why", "job").output
    assert desk.lines("starts") == ["1"]


@pytest.mark.parametrize("where", ["direct", "sge"])
def test_the_time_limit_ends_a_job_with_all_its_processes(where, request):
    """Slurm's shortest limit is a minute, and it checks twice a minute."""
    desk = request.getfixturevalue(f"on_{where}")
    desk.submit("sleep 600 & sleep 600", "--time=1s").wait(1)

    assert desk.ending() == ("ERRORED", "OUT_OF_WALLTIME")
    assert len(desk.jobs()) == 1
    assert desk.queue() == []


def test_going_on_past_the_time_limit_is_opt_in(on_direct):
    script = "[ $RUNWARD_ATTEMPT != 1 ] || sleep 600"
    on_direct.submit(script, "--time=3s", "--max-continuations=1").wait(0)

    failures = [attempt["failure"] for attempt in on_direct.export()["attempts"]]
    assert [failure and failure["name"] for failure in failures] == ["OUT_OF_WALLTIME", None]
