"""`runward doctor`. A scheduler's commands run only inside a sandbox."""

import sys

import pytest


@pytest.fixture(autouse=True)
def no_users_file(lab, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(lab.path / "config"))


def doctor(machine, settings):
    """Its exit status and its output, for a cluster with these settings."""
    folder = machine.folder()
    (folder / "runward.toml").write_text(f'[clusters.lab]\nscheduler = "slurm"\n{settings}')
    done = machine.run(sys.executable, "-m", "runward", "doctor", "lab", cwd=folder)
    assert done.stderr == ""
    return done.returncode, done.stdout


def test_with_no_cluster_named_it_says_how_to_check_one(lab):
    assert "To check a scheduler: runward doctor slurm" in lab.cli("doctor").output


def test_it_checks_every_named_cluster_and_leaves_nothing_behind(lab):
    lab.write("", "file")
    source = '[clusters.bad]\nscheduler = "direct"\nworkdir = "file/jobs"\n[clusters.direct]'
    path = lab.write(source, "runward.toml")
    head, bad, good = lab.cli("doctor", expect=1).output.split(":\nok")
    assert f"ok      settings in {path}" in head
    assert "FAILED  job folders" in bad
    assert "Set `workdir`" in bad
    assert "FAILED" not in good
    assert not list(lab.storage.iterdir())


def test_storage_that_can_t_be_written_is_named(lab):
    storage = str(lab.write("", "file") / "runs")
    assert "Set RUNWARD_STORAGE" in lab.cli("doctor", expect=1, RUNWARD_STORAGE=storage).output


def test_a_scheduler_that_is_not_installed_is_named(sandbox):
    path = f"PATH={sandbox.home}/bin"
    assert sandbox.run("sh", "-c", "mkdir ~/bin && ln -s /bin/bash ~/bin").returncode == 0
    done = sandbox.run("env", path, sys.executable, "-m", "runward", "doctor", "slurm")
    assert done.returncode == 1
    assert "FAILED  scheduler slurm" in done.stdout
    assert "sinfo: command not found" in done.stdout


def test_a_sound_cluster_passes_over_ssh(slurm, sshd):
    status, output = doctor(slurm, f'host = "{sshd.host}"')
    assert status == 0, output
    for subject in ("connection to cluster", "scheduler slurm", "job folders in ./runward_jobs"):
        assert f"ok      {subject}" in output


def test_a_refused_login_is_told_once_and_nothing_more_is_checked(slurm, sshd):
    options = '["-oControlPath=none", "-oPubkeyAuthentication=no"]'
    status, output = doctor(slurm, f'host = "{sshd.host}"\nssh_options = {options}')
    assert (status, output.count("Permission denied")) == (1, 1)
    assert "Make `ssh cluster` work" in output
    assert "scheduler slurm" not in output
