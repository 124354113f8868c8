import pytest

from clusters.gridengine import GridEngine
from runward.schedulers import Exit, Phase
from schedulers.driver import Driver, drive


@pytest.fixture
def driver(sge: GridEngine) -> Driver:
    return drive("sge", sge)


def test_grid_engine_gets_what_was_asked(sge: GridEngine, driver: Driver) -> None:
    job_id = driver.start(
        "true\n#$ -l h_rt=9:0:0,h_fsize=1G -h\n",
        cpus=4, memory_mb=4096, time_limit_s=600, queue="main", account="lab", stderr="a b",
        avoid_nodes=("n8", "n9"),
    )  # fmt: skip
    shown = sge.admin(f"qstat -j {job_id}")
    for fact in ("smp range: 4", "h_vmem=1024M", "h_rt=600", "h_fsize=1G", "!(n8|n9)", ":a b\n"):
        assert fact in shown
    assert driver.until(job_id, Phase.WAITING).reason == "held (hqw)"


def test_a_refusal_names_the_directive_and_the_choices(driver: Driver) -> None:
    message = driver.refusal("#$ -q gpu\ntrue").message
    assert message.startswith("the queue 'gpu' does not exist; there are: main. The reply was: ")
    assert message.endswith("(see #$ -q gpu)")
    assert "there are: lab. " in driver.refusal(account="art").message


def test_a_job_that_would_wait_for_ever_is_refused(driver: Driver) -> None:
    assert (
        driver.refusal(time_limit_s=7200).message == "no suitable queues (see #$ -l h_rt=02:00:00)"
    )


def test_a_job_that_asks_for_a_load_value_is_not_refused(driver: Driver) -> None:
    driver.start("#$ -l mem_free=1M\ntrue")


def test_a_disabled_queue_only_makes_a_job_wait(sge: GridEngine, driver: Driver) -> None:
    sge.admin("qmod -d main")
    try:
        job_id = driver.start("true")
        assert driver.statuses(job_id)[job_id].phase is Phase.WAITING
    finally:
        sge.admin("qmod -e main")


def test_the_error_state_is_for_ever_and_says_why(driver: Driver) -> None:
    cause = driver.until(driver.start("true", stdout="missing/log"), Phase.NEVER_RUNNABLE).cause
    assert cause.status == Exit.LAUNCH_FAILED
    assert "can't open output file" in cause.message
