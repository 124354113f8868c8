"""Getting nodes from Slurm and its kin: how many, with what on them, and what can't be had."""

import json
import re
import sys

import pytest

from backends.kit import IMPORTS, OnSlurm
from backends.slurm_kit import count_submissions, fill_cluster, fit, job_ids
from backends.test_contract import FINISHED, NOISE
from support import eventually

WHERE = """
def loop():
    names = "SLURMD_NODENAME SLURM_JOB_ID CUDA_VISIBLE_DEVICES FROM_SETUP FROM_LAUNCHER"
    note("places", json.dumps([rank(), os.getcwd(), *map(os.environ.get, names.split())]))
"""


def test_a_queued_job_can_be_paused_and_then_runs_the_code_that_was_submitted(on_slurm):
    site = on_slurm
    site.write(
        "runward.toml",
        """
        [clusters.lab]
        scheduler = "slurm"
        poll_interval_s = 0.3
        setup = "export FROM_SETUP=yes"
        launcher = "env FROM_LAUNCHER=yes"
        """,
    )
    site.write("model.py", "VERSION = 1")
    blocker = fill_cluster(site)
    program = site.launch(
        WHERE
        + """
import model

def with_version():
    loop()
    return __import__("model").VERSION

scaling = train.ScalingConfig(num_workers=3, use_gpu=True)
run_config = train.RunConfig("run", backend="lab")
trainer = train.DataParallelTrainer(with_version, scaling_config=scaling, run_config=run_config)
note("version", trainer.fit().return_value)
"""
    )
    assert site.until(detail="is waiting")["status"] == "SCHEDULING"
    assert re.search(r"in the queue +job \d+ is waiting", site.cli("status", "run").output)
    site.write("model.py", "VERSION = 'edited'")

    site.cli("pause", "run")
    site.until("PAUSED")
    assert job_ids(site) == [blocker]
    site.shell(f"scancel {blocker}")
    site.cli("resume", "run")
    program.wait(0)

    assert site.notes("version") == [1]
    places = sorted(site.notes("places"))
    job, cwd = places[0][3], str(site.path)
    assert places == [
        [0, cwd, "n1", job, "0,1", "yes", "yes"],
        [1, cwd, "n1", job, "0,1", "yes", "yes"],
        [2, cwd, "n2", job, "0", "yes", "yes"],
    ]
    assert len(site.export()["attempts"]) == 1
    assert not site.leftovers()


@pytest.mark.parametrize(
    ("cluster", "name", "words"),
    [
        ({"queue": "nope"}, "INVALID_QUEUE", "the partition 'nope' does not exist"),
        ({"python": "/no/python"}, "LAUNCH_FAILED", "/no/python: No such file"),
        ({"launcher": "true"}, "LAUNCH_FAILED", "never started its agents"),
    ],
    ids=["queue", "python", "launcher"],
)
def test_what_cannot_start_is_submitted_once_and_told_once(on_slurm, cluster, name, words):
    submissions = count_submissions(on_slurm)
    output = on_slurm.launch(fit("three_steps", **cluster)).wait(0).output
    assert output.count(words) == output.count("Not retried") == 1, output
    assert on_slurm.ending() == ("ERRORED", name)
    assert submissions() == 1
    assert not on_slurm.leftovers()


def test_a_script_with_a_wrong_partition_is_told_how_to_use_the_right_one(on_slurm):
    on_slurm.write("train.py", "import os; print('in', os.environ['SLURM_JOB_PARTITION'])")
    run = ("run", "--on", "slurm", "--name", "run", "--time", "5m", "--partition")
    output = on_slurm.cli(*run, "gpu", "train.py", expect=1).output
    assert "the partition 'gpu' does not exist" in output
    assert "repeat the `runward run` command with --name run." in output
    assert "in urgent" in on_slurm.cli(*run, "urgent", "train.py").output


def test_a_python_without_runward_s_dependencies_says_so(lab):
    site = OnSlurm(lab)
    site.write("bare", f'#!/bin/sh\nexec {sys.executable} -S "$@"').chmod(0o755)
    output = site.launch(fit("three_steps", scheduler="direct", python="./bare")).wait(0).output
    assert "lacks msgspec, cloudpickle, psutil" in output
    assert "Traceback" not in output
    assert site.ending() == ("ERRORED", "LAUNCH_FAILED")


def test_in_the_user_s_own_allocation_nothing_is_submitted(on_slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    runs = [
        fit("loop", name="fits", workers=2, needs={"GPU": 1}, setup="export FROM_SETUP=yes"),
        fit("loop", name="large", workers=3, needs={"GPU": 1}),
        fit("loop", name="broken", setup=["true", "echo no such module; false"]),
    ]
    site.write("main.py", IMPORTS + WHERE + "".join(runs))
    site.shell(f"sbatch -N2 --gres=gpu:1 -o output --wrap '{sys.executable} main.py'")
    eventually(lambda: site.export("broken").get("exit_code"), "the last run to end")
    eventually(lambda: not site.leftovers(), "the job to end")

    output = "\n".join(site.lines("output"))
    places = [place[2:] for place in sorted(site.notes("places"))]
    assert places == [[node, places[0][1], "0", "yes", None] for node in ("n1", "n2")], output
    assert site.ending("fits") == FINISHED
    assert site.ending("large") == ("ERRORED", "INVALID_RESOURCES")
    assert "this allocation, which has 2 GPUs on 2 nodes" in output
    assert site.ending("broken") == ("ERRORED", "SETUP_FAILED")
    assert "the set-up line 'echo no such module; false' failed with status 1" in output
    assert "| no such module" in output
    assert not NOISE.search(output), output
    assert submissions() == 1


@pytest.mark.parametrize("scheduler", ["direct", "sge"])
def test_other_schedulers_take_a_group_on_one_node(scheduler, lab, request):
    site = OnSlurm(lab, request.getfixturevalue("sge") if scheduler == "sge" else None)
    site.open_gate("go")
    wide = fit("three_steps", name="wide", scheduler=scheduler, workers_per_node=1)
    output = site.launch(fit("three_steps", scheduler=scheduler) + wide).wait(0).output
    assert site.ending() == FINISHED
    assert site.checkpoints() == [(step, "COMMITTED") for step in (1, 2, 3)]
    assert site.ending("wide") == ("ERRORED", "INVALID_RESOURCES")
    assert "only Slurm can give a group 2 nodes" in output


def test_the_lead_agent_hears_only_those_who_know_the_secret(on_slurm):
    site = on_slurm
    late = '[ "$SLURM_NODEID" = 0 ] || until [ -e met ]; do sleep 0.05; done\nexec "$@"'
    site.write("late.sh", late)
    site.write(
        "stranger.py",
        """
        import socket, sys

        from runward._protocol.nodes import Present
        from runward._protocol.framing import frame
        from runward._core.pool.placement import Node

        with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock:
            heard = sock.makefile("rb")
            sock.sendall(heard.read(32))  # Its own challenge, and then its own proof.
            sock.sendall(heard.read(32) + frame(Present(1, "stranger", Node(1))))
            try:
                print(len(heard.read()))
            except ConnectionError:
                print(0)
        """,
    )
    site.open_gate("go")
    program = site.launch(fit("three_steps", workers_per_node=1, launcher="sh late.sh"))
    [path] = eventually(lambda: list(site.storage.glob("run/*/mailbox/meeting-*[0-9]")))
    meeting = json.loads(path.read_text())
    assert path.stat().st_mode & 0o077 == 0
    assert meeting["secret"] not in site.shell("ps -A -ww -o args= e")
    assert site.shell(f"{sys.executable} stranger.py {meeting['lead']['port']}") == "0"

    site.open_gate("met")
    program.wait(0)
    assert [worker["host"] for worker in site.export()["attempts"][0]["workers"]] == ["n1", "n2"]
    assert not path.exists()


VALIDATED = """
def loop():
    note("training-job", os.environ["SLURM_JOB_ID"])
    save(1, validation=True)

def validate(checkpoint):
    note("validating-job", os.environ["SLURM_JOB_ID"])
    pass_gate("go")
    return {"accuracy": 1}
"""


def test_a_validation_has_a_job_of_its_own_which_outlives_training_and_the_controller(on_slurm):
    site = on_slurm
    controller = site.launch(
        VALIDATED + fit("loop", validate="validate", workers_per_node=1, controllers_in_jobs=False)
    )
    site.at_gate("go")
    eventually(lambda: job_ids(site) == site.lines("validating-job"), "training's job to go")
    assert site.lines("training-job")[0] not in job_ids(site)
    assert site.shell("squeue -h -o '%D %C'") == "1 1"

    controller.process.kill()
    controller.wait()
    site.open_gate("go")
    assert "validated checkpoint_000000" in site.cli("resume", "run").output
    assert site.checkpoints() == [(1, "VALIDATED")]
    assert len(site.lines("validating-job")) == 1
    assert not site.leftovers()


def test_a_validation_can_stay_beside_the_workers_and_a_refused_one_fails_alone(on_slurm):
    site = on_slurm
    site.open_gate("go")
    beside = fit("loop", workers=1, validate="validate", validation_jobs=False)
    refused = fit("loop", workers=1, name="refused", validate="validate, resources={'GPU': 3}")
    output = site.launch(VALIDATED + beside + refused).wait(0).output
    assert site.lines("validating-job") == site.lines("training-job")[:1]
    assert site.checkpoints() == [(1, "VALIDATED")]
    assert site.ending("refused") == FINISHED
    assert site.export("refused")["checkpoints"][0]["status"] == "VALIDATION_FAILED"
    assert "validation of checkpoint_000000 could not run: Requested node" in output
    assert not site.leftovers()
