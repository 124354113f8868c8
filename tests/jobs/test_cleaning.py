"""`runward rm` for batch jobs whose folders are in a `workdir`, here or on a host."""

import os

from jobs.desk import FINISHED


def below(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def in_workdir(desk):
    desk.shell(f"mkdir {(workdir := desk.path / 'jobs')}")
    desk.configure(workdir=str(workdir))
    return workdir


def test_rm_reaches_the_folder_on_a_host_and_leaves_what_the_job_wrote(on_ssh, sshd):
    desk, workdir = on_ssh, in_workdir(on_ssh)
    script = "#SBATCH --array=0-1 --output=mine.log\necho said; echo 1 >../attempt-1.notes\n"
    desk.submit(script, name="a $b").wait(0)
    desk.submit("true\n", name="plain").wait(0)
    [folder], before = workdir.glob("a*"), below(workdir)
    with sshd.stopped():
        assert "can't clean the job's folder" in desk.cli("rm", "plain", "-y", expect=1).output
    assert (below(workdir), desk.export("plain")["status"]) == (before, "FINISHED")

    assert f"are left in {sshd.host}:{folder}" in desk.cli("rm", "*", "--yes").output
    assert os.listdir(workdir) == [folder.name]
    assert below(folder) == ["attempt-1.notes", "work", "work/mine.log"]
    assert not list(desk.storage.glob("[!.]*"))


def test_rm_of_a_copy_spares_the_job_s_folder_and_one_that_is_killed_there_goes_on(on_direct):
    desk, workdir = on_direct, in_workdir(on_direct)
    desk.submit("true\n").wait(0)
    desk.shell(f"cp -a {desk.storage}/job {desk.storage}/backup")
    before = below(workdir)
    desk.cli("rm", "backup", "--yes")
    assert below(workdir) == before
    desk.shadow("rm", '"$real" -- attempt-1.outcome; kill -KILL $$')
    desk.cli("rm", "job", "--yes", expect=1)
    assert desk.ending() == FINISHED
    (desk.path / "bin/rm").unlink()
    desk.cli("rm", "job", "--yes")
    assert not [*os.listdir(workdir), *desk.storage.glob("[!.]*")]


def test_a_job_that_was_refused_and_sent_again_has_two_folders_and_both_go(on_slurm):
    desk, workdir = on_slurm, in_workdir(on_slurm)
    desk.submit("true\n", "--queue", "nosuch").wait(1)
    desk.submit("true\n").wait(0)
    assert len(os.listdir(workdir)) == 2
    desk.cli("rm", "job", "--yes")
    assert not os.listdir(workdir)
