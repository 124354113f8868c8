import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest

from runward._model.errors import UsageError
from runward.schedulers import Exit, Phase, SchedulerError
from schedulers.driver import Driver, local_shell
from support import eventually

SWEEPING_TOOLS = ("awk", "cut", "date", "grep", "tr")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and setsid")


@pytest.fixture
def driver(tmp_path: Path) -> Iterator[Driver]:
    direct = Driver("direct", local_shell, tmp_path)
    yield direct
    direct.cancel(*direct.requests)


def keeper(job_id: str) -> int:
    return int(job_id.partition("-")[0])


def logged_processes(driver: Driver, job_id: str, count: int) -> list[psutil.Process]:
    eventually(lambda: driver.log(job_id).count("\n") >= count, "the job's pids")
    return [psutil.Process(int(pid)) for pid in driver.log(job_id).split()]


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_job_has_a_session_of_its_own(driver: Driver) -> None:
    job_id = driver.start("echo $$; sleep 600")
    (script,) = logged_processes(driver, job_id, 1)
    assert os.getsid(script.pid) == keeper(job_id)


@pytest.mark.skipif(not shutil.which("perl"), reason="needs Perl")
def test_without_setsid_as_on_macos_perl_detaches_it(driver: Driver) -> None:
    tools = driver.folder / "bin"
    tools.mkdir()
    for name in ("chmod", "cp", "perl", "ps", "sh", "sleep", "uname", *SWEEPING_TOOLS):
        (tools / name).symlink_to(shutil.which(name))
    driver.shell = lambda command, cwd: local_shell(f"PATH={tools}; {command}", cwd)
    job_id = driver.start("sleep 600")
    driver.shell = local_shell
    assert os.getsid(keeper(job_id)) == keeper(job_id)


@linux_only
def test_a_cancelled_job_is_gone_only_when_its_descendants_are(driver: Driver) -> None:
    job_id = driver.start("""
        (setsid sh -c 'echo $$; exec sleep 600' &)
        (env -i sh -c 'echo $$; exec sleep 600' &)
        setsid env -i sh -c 'trap "" TERM; echo $$; exec sleep 600' &
        wait
    """)
    processes = logged_processes(driver, job_id, 3)
    driver.cancel(job_id)
    driver.until(job_id, Phase.ABSENT)
    assert not any(map(alive, processes))


def test_what_a_script_leaves_behind_is_ended(driver: Driver) -> None:
    job_id = driver.start("sleep 600 & echo $!; until [ -e go ]; do sleep 0.1; done")
    (stray,) = logged_processes(driver, job_id, 1)
    (driver.folder / "go").touch()
    assert driver.ending(job_id).exit_status == 0
    assert not alive(stray)


@linux_only
def test_a_job_outlives_its_keeper_and_can_still_be_cancelled(driver: Driver) -> None:
    job_id = driver.start("echo $$; exec sleep 600")
    (script,) = logged_processes(driver, job_id, 1)
    process = psutil.Process(keeper(job_id))
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(process), "the keeper to die")
    assert driver.statuses(job_id)[job_id].phase is Phase.RUNNING
    driver.cancel(job_id)
    driver.until(job_id, Phase.ABSENT)
    assert not alive(script)


def test_a_reused_pid_is_neither_the_job_nor_killed(driver: Driver) -> None:
    job_id = driver.start("true")
    driver.ending(job_id)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        reused = f"{stranger.pid}-{job_id.partition('-')[2]}"
        assert driver.statuses(reused)[reused].phase is Phase.ABSENT
        driver.cancel(reused)
    assert stranger.returncode == 0


def test_a_job_on_another_login_node_is_not_taken_for_gone(driver: Driver) -> None:
    with pytest.raises(SchedulerError, match="login2"):
        driver.statuses("123-test.abc@login2")
    with pytest.raises(SchedulerError):
        driver.cancel("123-test.abc@login2")


def test_the_time_limit_is_kept(driver: Driver) -> None:
    ending = driver.ending(driver.start("sleep 600", time_limit_s=1))
    assert ending.cause.status == Exit.OUT_OF_WALLTIME


def test_what_cant_work_is_refused(driver: Driver) -> None:
    assert driver.refusal(stdout="missing/log").status == Exit.LAUNCH_FAILED
    request = driver.write("true")
    (driver.folder / "job.sh").unlink()
    assert driver.submit(request).status == Exit.INVALID_SCRIPT
    with pytest.raises(UsageError, match="one machine"):
        driver.write("true", nodes=2)
