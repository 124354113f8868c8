"""The ways in which Slurm ends a job, or starts it again."""

import pytest

from jobs.desk import FINISHED, Desk, gated
from support import eventually

HOG = "python -c 'bytearray(b\"x\") * 400_000_000'"


def failures(desk):
    return [a["failure"] and a["failure"]["name"] for a in desk.export()["attempts"]]


def test_the_end_is_known_without_accounting(slurm_without_accounting, lab):
    desk = Desk(lab, "slurm", slurm_without_accounting)
    scripts = {"good": "srun true", "bad": "exit 3", "cancelled": gated()}
    programs = [desk.submit(script, name=name) for name, script in scripts.items()]
    desk.wait_for_starts()
    desk.cancel(desk.job_id("cancelled"))

    assert [program.wait().returncode for program in programs] == [0, 1, 1]
    assert [desk.ending(name)[1] for name in scripts] == ["SUCCESS", "NONZERO_EXIT", "CANCELLED"]


@pytest.mark.usefixtures("slurm_with_memory_limits")
@pytest.mark.parametrize("line", [HOG, f"srun {HOG}; true"], ids=["script", "step"])
def test_out_of_memory_is_named(on_slurm, line):
    on_slurm.submit(f"echo last words; {line}", "--memory=100M").wait(1)

    assert on_slurm.ending() == ("ERRORED", "OUT_OF_MEMORY")
    assert "last words" in on_slurm.cli("why", "job").output
    assert len(on_slurm.jobs()) == 1


def test_a_node_that_has_failed_twice_is_avoided(on_slurm, slurm):
    controller = on_slurm.submit(gated())
    for attempt in (1, 2):
        on_slurm.wait_for_starts(attempt)
        on_slurm.until("RUNNING", "running on n1")
        on_slurm.cli("pause", "job")  # Until the node is back, so that it could be chosen again.
        with slurm.node_down("n1"):
            on_slurm.until("PAUSED")
        eventually(lambda: not on_slurm.queue())
        on_slurm.cli("resume", "job")
    on_slurm.until("RUNNING", "running on n2")
    assert "ExcNodeList=n1" in on_slurm.shell(f"scontrol show job {on_slurm.job_id()}")
    on_slurm.release()

    controller.wait(0)
    assert failures(on_slurm) == ["NODE_FAILURE", "NODE_FAILURE", None]
    assert on_slurm.lines("starts") == ["1", "2", "3"]


def preempt(desk):
    desk.shell("sbatch --partition=urgent --nodelist=n1 --cpus-per-task=8 --wrap=true")


def test_a_preempted_job_is_submitted_again_within_its_budget(on_slurm):
    options = ("--max-failures=0", "--max-preemption-failures=1")
    controller = on_slurm.submit(gated("#SBATCH --nodelist=n1"), *options)
    for attempt in (1, 2):
        on_slurm.wait_for_starts(attempt)
        preempt(on_slurm)

    controller.wait(1)
    assert on_slurm.ending() == ("ERRORED", "PREEMPTED")
    assert failures(on_slurm) == ["PREEMPTED", "PREEMPTED"]


def test_a_script_that_asks_to_be_requeued_is_left_to_slurm(on_slurm):
    controller = on_slurm.submit(gated("#SBATCH --requeue --nodelist=n1"))
    on_slurm.wait_for_starts(1)
    preempt(on_slurm)
    on_slurm.until("SCHEDULING")
    on_slurm.wait_for_starts(2)
    on_slurm.release()

    controller.wait(0)
    assert failures(on_slurm) == [None]
    assert on_slurm.lines("starts") == ["1", "1"]
    assert on_slurm.cli("logs", "job").output.count("begun") == 2


@pytest.mark.parametrize("where", ["slurm", "sge"])
def test_an_array_is_one_job_that_fails_if_a_task_does(where, request):
    desk = request.getfixturevalue(f"on_{where}")
    desk.submit("""
        #SBATCH --array=1-3%2 --output=task-%2a
        #$ -t 1-3 -o task-0$TASK_ID
        task=$SLURM_ARRAY_TASK_ID$SGE_TASK_ID
        echo "I am $task"; exit $((task == 2 ? 5 : 0))
    """).wait(1)

    who = {"slurm": "task 2 of the array", "sge": "the job"}[desk.scheduler]
    assert desk.export()["exit_code"]["message"] == f"{who} exited with status 5"
    assert [desk.lines(f"task-0{task}") for task in "123"] == [[f"I am {task}"] for task in "123"]
    assert desk.queue() == []


def test_a_signal_for_the_batch_shell_reaches_the_script(on_slurm):
    script = gated("#SBATCH --signal=B:USR1@60\ntrap 'echo warned' USR1; trap 'echo again' INT")
    controller = on_slurm.submit(script, SLURM_ARRAY_JOB_ID="999999", SLURM_ARRAY_TASK_ID="4")
    controller.wait_for("begun")
    for name, answer in (("USR1", "warned"), ("INT", "again")):
        on_slurm.shell(f"scancel --batch --signal={name} {on_slurm.job_id()}")
        controller.wait_for(answer)
    on_slurm.release()

    controller.wait(0)
    assert on_slurm.ending() == FINISHED
