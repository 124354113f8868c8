"""What holds for every scheduler that can run here, checked by running it."""

import shlex
from collections.abc import Iterator

import pytest

from runward.schedulers import Exit, Phase, Request
from schedulers.driver import Driver, drive, local_shell

AWKWARD = 'it\'s 50%j "odd" $(here); & *'


@pytest.fixture(params=["slurm", "sge", "direct", "slurm over ssh"])
def driver(request: pytest.FixtureRequest) -> Iterator[Driver]:
    if request.param == "direct":
        folder = request.getfixturevalue("tmp_path") / AWKWARD
        folder.mkdir()
        direct = Driver("direct", local_shell, folder)
        yield direct
        direct.cancel(*direct.requests)
    elif request.param == "slurm over ssh":
        sshd = request.getfixturevalue("sshd")
        remote = drive("slurm", sshd.sandbox, AWKWARD)
        remote.shell = lambda command, cwd: sshd.sandbox.run(
            "ssh",
            sshd.host,
            f"echo Welcome; cd {shlex.quote(str(cwd))} && sh -c {shlex.quote(command)}",
        )
        yield remote
    else:
        yield drive(request.param, request.getfixturevalue(request.param), AWKWARD)


def test_jobs_run_in_their_folder_and_are_found_afterwards(driver: Driver) -> None:
    driver.probe()
    variable = driver.scheduler.job_id_variable
    good = driver.start(
        f"echo ${variable}; pwd -P >&2", name=f"7 {AWKWARD}\n#$ -h", time_limit_s=600
    )
    bad = driver.start("exit 3")
    endings = [driver.ending(job_id) for job_id in (good, bad)]
    assert [(end.cause.status, end.exit_status) for end in endings] == [
        (Exit.SUCCESS, 0),
        (Exit.NONZERO_EXIT, 3),
    ]
    assert driver.log(good).splitlines()[-2:] == [good, str(driver.folder.resolve())]
    assert driver.find(driver.requests[good]) == [good]
    assert driver.find(Request(name="test", token="unused")) == []
    driver.cancel(good, bad)


def test_a_running_job_is_found_seen_and_cancelled(driver: Driver) -> None:
    job_id = driver.start("echo started; sleep 600")
    assert driver.find(driver.requests[job_id]) == [job_id]
    driver.until_logged(job_id, "started")
    unknown = f"999{job_id}"
    statuses = driver.statuses(job_id, unknown)
    assert statuses[job_id].phase is Phase.RUNNING
    assert len(statuses[job_id].nodes) == 1
    assert statuses[unknown].phase is Phase.ABSENT
    assert driver.statuses(unknown)[unknown].phase is Phase.ABSENT
    driver.cancel(unknown, job_id)
    assert driver.ending(job_id).cause.status == Exit.CANCELLED
