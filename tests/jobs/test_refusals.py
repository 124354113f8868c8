"""Jobs that can't run end at once. Jobs that only have to wait are left to."""

import pytest

from jobs.desk import ABORTED, FINISHED
from support import eventually


@pytest.mark.parametrize(
    ("where", "directive", "code", "advice"),
    [
        ("slurm", "#SBATCH -p gpu", "INVALID_QUEUE", "there are: main, urgent"),
        ("ssh", "#SBATCH -A art", "INVALID_ACCOUNT", "which are: lab"),
        ("ssh", "#SBATCH --tiem=5", "INVALID_OPTION", "unrecognized option"),
        ("sge", "#$ -q gpu", "INVALID_QUEUE", "there are: main"),
        ("sge", "#$ -l h_rt=9:00:00", "INVALID_RESOURCES", "no suitable queues"),
    ],
)
def test_a_refusal_names_the_directive_and_is_not_retried(where, directive, code, advice, request):
    desk = request.getfixturevalue(f"on_{where}")
    output = desk.submit(f"{directive}\ntrue").wait(1).output

    assert desk.ending() == ("ERRORED", code)
    assert directive in output
    assert advice in output
    assert "try 1 of" not in output
    assert [job["id"] for job in desk.jobs()] == [None]


def test_a_job_that_never_ran_leaves_its_name_for_the_fixed_one(on_slurm):
    assert "and submit it again" in on_slurm.submit("#SBATCH -p gpu\ntrue").wait(1).output
    on_slurm.submit("#SBATCH -p main\ntrue").wait(0)
    assert "is not run again" in on_slurm.submit("#SBATCH -p main\ntrue").wait(0).output
    assert "needs a new name" in on_slurm.submit("#SBATCH -p main\nfalse").wait(2).output
    assert len(on_slurm.jobs()) == 2


def test_a_job_that_slurm_can_never_run_is_cancelled(on_slurm):
    hopeless = {"long": "--time=2:00:00", "wide": "--nodes=3", "qos": "--qos=short --time=10"}
    programs = {n: on_slurm.submit(f"#SBATCH {d}\ntrue", name=n) for n, d in hopeless.items()}

    for name, program in programs.items():
        assert "can never run it" in program.wait(1).output
        assert f"#SBATCH {hopeless[name].split()[-1]}" in program.output
    assert on_slurm.queue() == []
    assert {name: on_slurm.ending(name)[1] for name in hopeless} == {
        "long": "INVALID_TIME_LIMIT",
        "wide": "INVALID_RESOURCES",
        "qos": "INVALID_TIME_LIMIT",
    }


def test_a_job_in_grid_engines_error_state_is_cancelled(on_sge):
    output = on_sge.submit("#$ -i /nowhere/input\ntrue").wait(1).output

    assert on_sge.ending() == ("ERRORED", "LAUNCH_FAILED")
    assert "/nowhere/input" in output
    assert on_sge.queue() == []


def test_a_job_that_grid_engine_would_queue_for_ever_is_refused(on_sge):
    """A resource that hosts report stops `-w e` from judging the rest."""
    output = on_sge.submit("#$ -l h_rt=9:00:00 -l mem_free=1M\ntrue").wait(1).output

    assert on_sge.ending() == ("ERRORED", "INVALID_RESOURCES")
    assert "h_rt=9:00:00" in output
    assert on_sge.queue() == []


def test_grid_engine_may_be_asked_for_a_resource_that_hosts_report(on_sge):
    on_sge.submit("#$ -l h_rt=300 -l mem_free=1M\ntrue").wait(0)

    assert on_sge.ending() == FINISHED


@pytest.mark.parametrize(
    ("where", "reason", "release"),
    [("slurm", "JobHeldUser", "scontrol release"), ("sge", "held (hqw)", "qrls")],
)
def test_a_held_job_shows_why_and_is_left_alone(where, reason, release, request):
    desk = request.getfixturevalue(f"on_{where}")
    controller = desk.submit("#SBATCH --hold\n#$ -h\ntrue")
    desk.until("SCHEDULING", reason)
    desk.shell(f"{release} {desk.job_id()}")

    assert reason in controller.wait(0).output
    assert len(desk.jobs()) == 1


def test_a_waiting_job_can_be_aborted(on_slurm):
    controller = on_slurm.submit("#SBATCH --hold\ntrue", "--output=never")
    on_slurm.job_id()
    on_slurm.cli("abort", "job")

    assert (on_slurm.ending(), on_slurm.queue()) == (ABORTED, [])
    controller.wait(130)


def test_a_full_queue_is_waited_for_without_spending_tries(on_slurm):
    on_slurm.configure(backoff_tries=1, backoff_s=0.05)
    blocker = on_slurm.shell("sbatch --parsable --qos=onejob --hold --wrap=true")
    submits = on_slurm.count_calls("sbatch")
    controller = on_slurm.submit("true", "--qos=onejob")
    on_slurm.until("SCHEDULING", "waiting for room in the queue")
    eventually(lambda: submits() >= 3)
    on_slurm.cancel(blocker)

    assert "PAUSED" not in controller.wait(0).output
    assert controller.output.count("waiting for room") == 1


def test_a_missing_directory_fails_the_job_although_it_has_outputs(on_slurm):
    output = on_slurm.submit("#SBATCH --chdir=/nowhere\ntrue", "--output=out").wait(1).output

    assert on_slurm.ending() == ("ERRORED", "NONZERO_EXIT")
    assert "/nowhere: No such file" in output
