import pytest

from clusters.slurm import Slurm
from runward.schedulers import Exit, Phase, QueueFull, Request, SchedulerError
from schedulers.driver import Driver, drive
from schedulers.record import HOG
from support import eventually


@pytest.fixture
def driver(slurm: Slurm) -> Driver:
    return drive("slurm", slurm)


def test_slurm_gets_what_was_asked_whatever_the_profile_says(slurm: Slurm, driver: Driver) -> None:
    profile = {"SBATCH_PARTITION": "main", "SQUEUE_PARTITION": "main", "SCANCEL_PARTITION": "main"}
    driver.shell = lambda command, cwd: slurm.run("sh", "-c", command, cwd=cwd, env=profile)
    job_id = driver.start(
        "#SBATCH -p main --mem-per-cpu=9G --hold --comment='a b' -x n2\ntrue",
        nodes=1, tasks=2, cpus=3, gpus=2, memory_mb=700, time_limit_s=240,
        queue="urgent", account="lab", qos="short", stderr='a "b" #c',
    )  # fmt: skip
    shown = slurm.admin(f"scontrol show job {job_id}")
    for fact in (
        "NumTasks=2", "CPUs/Task=3", "gpu:2", "MinMemoryNode=700M", "TimeLimit=00:04:00",
        "Requeue=0", "Partition=urgent", "QOS=short", "Comment=a b", "ExcNodeList=n2",
        '/a "b" #c\n',
    ):  # fmt: skip
        assert fact in shown
    assert driver.until(job_id, Phase.WAITING).reason == "JobHeldUser"
    driver.cancel(job_id)
    assert driver.ending(job_id).cause.status == Exit.CANCELLED


def test_a_refusal_names_the_directive_and_the_choices(driver: Driver) -> None:
    message = driver.refusal("#SBATCH -p gpu -t 5\ntrue").message
    assert message.startswith("the partition 'gpu' does not exist; there are: main, urgent. ")
    assert message.endswith("(see #SBATCH -p gpu)")
    assert "is not one of yours, which are: lab. " in driver.refusal(account="art").message
    assert "normal, onejob, short, twocores. " in driver.refusal(qos="long").message
    assert driver.refusal(memory_mb=10**6, cpus=2).message.endswith("(see #SBATCH --mem=1000000M)")


def test_a_submit_limit_is_a_full_queue(driver: Driver) -> None:
    driver.start("sleep 600", qos="onejob")
    with pytest.raises(QueueFull):
        driver.start("true", qos="onejob")


def test_jobs_that_can_never_run_are_told_from_those_that_wait(driver: Driver) -> None:
    full = driver.start("sleep 600", nodes=2, tasks=2, cpus=7)
    assert driver.until(full, Phase.RUNNING).nodes == ("n1", "n2")
    failed = driver.start("exit 1")
    waiting = driver.start("true", cpus=8, queue="main,urgent", time_limit_s=1800)
    hopeless = {
        driver.start("true", time_limit_s=7200): Exit.INVALID_TIME_LIMIT,
        driver.start("true", time_limit_s=600, qos="short"): Exit.INVALID_TIME_LIMIT,
        driver.start("true", nodes=3): Exit.INVALID_RESOURCES,
        driver.start(f"#SBATCH -d afterok:{failed}\ntrue"): Exit.INVALID_DEPENDENCY,
    }

    def causes() -> dict[str, int]:
        statuses = driver.statuses(*hopeless).items()
        return {job: s.cause.status for job, s in statuses if s.phase is Phase.NEVER_RUNNABLE}

    eventually(lambda: causes() == hopeless, "each job's cause")
    assert driver.statuses(waiting)[waiting].phase is Phase.WAITING


def test_an_array_is_one_job(driver: Driver) -> None:
    job_id = driver.start("#SBATCH -a 0-2%2\nexit $((SLURM_ARRAY_TASK_ID == 1))")
    assert driver.find(driver.requests[job_id]) == [job_id]
    assert driver.until(job_id, Phase.ENDED).cause.status == Exit.NONZERO_EXIT


def test_a_named_cluster_is_part_of_the_id(driver: Driver) -> None:
    job_id = driver.start("#SBATCH -M test\nsleep 600")
    assert job_id.endswith(";test")
    assert driver.find(driver.requests[job_id]) == [job_id]
    assert driver.statuses(job_id, "999999")[job_id].phase is not Phase.ABSENT
    driver.cancel(job_id, "999999")
    assert driver.ending(job_id).cause.status == Exit.CANCELLED


def test_output_that_cant_be_written_is_a_launch_failure(driver: Driver) -> None:
    job_id = driver.start("true", stdout="missing/log")
    assert driver.until(job_id, Phase.ENDED).cause.status == Exit.LAUNCH_FAILED
    assert driver.ending(job_id).cause.status == Exit.LAUNCH_FAILED


def test_a_folder_may_have_a_backslash(slurm: Slurm) -> None:
    driver = drive("slurm", slurm, "back\\slash %j")
    driver.until_logged(driver.start("echo here"), "here")


def test_out_of_memory_in_a_step_is_seen(slurm_with_memory_limits: Slurm, driver: Driver) -> None:
    ending = driver.ending(driver.start(f"srun {HOG}; true", memory_mb=100))
    assert (ending.cause.status, ending.exit_status) == (Exit.OUT_OF_MEMORY, 0)


def test_a_failed_node_ends_its_job_and_makes_others_wait(slurm: Slurm, driver: Driver) -> None:
    job_id = driver.start("echo started; sleep 600", avoid_nodes=("n1",))
    driver.until_logged(job_id, "started")
    with slurm.node_down("n2"):
        ending = driver.ending(job_id)
        wide = driver.start("true", nodes=2)
        eventually(lambda: driver.statuses(wide)[wide].reason, "a reason")
        assert driver.statuses(wide)[wide].phase is Phase.WAITING
    assert (ending.cause.status, ending.nodes) == (Exit.NODE_FAILURE, ("n2",))


def test_a_job_whose_reply_was_lost_is_found(slurm: Slurm, driver: Driver) -> None:
    request = driver.write("true")
    with slurm.controller_stalled(), pytest.raises(SchedulerError, match="timed out"):
        driver.submit(request)
    assert len(eventually(lambda: driver.find(request), "the job")) == 1


def test_not_found_is_not_said_while_accounting_is_down(slurm: Slurm, driver: Driver) -> None:
    with slurm.accounting_stopped(), pytest.raises(SchedulerError):
        driver.find(Request(token="unused"))


def test_everything_works_without_accounting(slurm_without_accounting: Slurm) -> None:
    driver = drive("slurm", slurm_without_accounting)
    assert driver.find(Request(token="unused")) == []
    job_id = driver.start("exit 3")
    assert driver.ending(job_id).exit_status == 3
    assert driver.find(driver.requests[job_id]) == [job_id]
