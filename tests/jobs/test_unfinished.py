"""A job is FINISHED only if it was this job, and it did all its work."""

import pytest

from jobs.desk import FINISHED, gated


@pytest.mark.parametrize(("asked", "name"), [("B:USR1@600", "USR1"), ("B:15@600", "TERM")])
def test_a_job_that_saves_and_exits_at_its_warning_is_continued(on_slurm, asked, name):
    script = gated(f"#SBATCH --time=12\n#SBATCH --signal={asked}\ntrap 'exit 0' {name}")
    controller = on_slurm.submit(script, "--max-continuations", "1")
    on_slurm.wait_for_starts()
    limit = f"scontrol update job {on_slurm.job_id()} TimeLimit=11"
    on_slurm.shell(f"{limit} && scancel --batch --signal={name} {on_slurm.job_id()}")
    on_slurm.wait_for_starts(2)
    on_slurm.release()

    assert "stopped at the warning of its time limit" in controller.wait(0).output
    assert on_slurm.export()["attempts"][0]["failure"]["name"] == "OUT_OF_WALLTIME"
    assert on_slurm.ending() == FINISHED


@pytest.mark.parametrize("controller_lives", [True, False])
def test_other_work_under_a_live_job_s_name_is_refused(on_direct, controller_lives):
    desk = on_direct
    controller = desk.submit(gated(), args=["300K"])
    desk.wait_for_starts()
    if not controller_lives:
        controller.process.kill()
        controller.wait()

    assert "in its arguments" in desk.submit(gated(), args=["400K"]).wait(2).output
    other = desk.submit(gated("echo other"), "--detach", args=["300K"])
    assert "in its script" in other.wait(2).output
    desk.release()
    desk.cli("resume", "job")
    desk.until("FINISHED")
    assert desk.lines("starts") == ["1"]


def test_abort_ends_a_direct_job_whose_keeper_is_suspended(on_direct):
    controller = on_direct.submit(gated())
    on_direct.wait_for_starts()
    on_direct.shell(f"kill -s STOP {on_direct.job_id().partition('-')[0]}")
    on_direct.cli("abort", "job")
    controller.wait(130)
    assert not on_direct.queue()
