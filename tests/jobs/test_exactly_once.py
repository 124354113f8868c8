"""However a submission goes wrong, the user's code runs once."""

import signal

import pytest

from jobs.desk import ABORTED, FINISHED, gated
from support import eventually

ONCE = "echo once >>$desk/starts"
SUBMITTERS = {"slurm": "sbatch", "sge": "qsub"}


def test_a_job_whose_reply_was_lost_is_adopted(on_slurm, slurm):
    submits = on_slurm.count_calls("sbatch")
    on_slurm.configure(backoff_tries=1, backoff_s=3600)
    with slurm.controller_stalled():
        controller = on_slurm.submit(ONCE)
        on_slurm.until("PAUSED", "Socket timed out")
    on_slurm.wait_for_starts()
    on_slurm.cli("resume", "job")

    controller.wait(0)
    assert on_slurm.lines("starts") == ["once"]
    assert submits() == 1


@pytest.mark.parametrize("where", ["slurm", "sge"])
def test_a_job_that_was_never_recorded_is_adopted_after_it_has_ended(where, request):
    desk = request.getfixturevalue(f"on_{where}")
    desk.shadow(SUBMITTERS[where], '"$real" "$@" >>$desk/accepted; exec sleep 600')
    controller = desk.submit(f"{ONCE}; exit 3")
    desk.wait_for_starts()
    controller.process.kill()
    controller.wait()
    eventually(lambda: not desk.queue())
    assert desk.jobs()[0]["id"] is None

    assert "exited with status 3" in desk.cli("resume", "job", expect=1).output
    assert desk.lines("starts") == ["once"]
    assert len(desk.lines("accepted")) == 1


def test_a_submission_that_lands_after_the_abort_never_runs(on_slurm):
    on_slurm.shadow("sbatch", 'echo "$@" >$desk/arguments; exec sleep 600')
    controller = on_slurm.submit(ONCE)
    (arguments,) = eventually(lambda: on_slurm.lines("arguments"))
    controller.process.send_signal(signal.SIGINT)
    controller.wait(130)
    (on_slurm.path / "bin/sbatch").unlink()
    on_slurm.shell(f"sbatch {arguments}")
    eventually(lambda: not on_slurm.queue())

    assert on_slurm.ending() == ABORTED
    assert "belongs to nobody" in on_slurm.lines("runs/job/job/attempt-1.log")[0]
    assert on_slurm.lines("starts") == []


@pytest.mark.parametrize("known", ["winner", "loser"])
def test_a_duplicate_leaves_before_the_users_code(on_slurm, known):
    on_slurm.shadow(
        "sbatch",
        f"""
        "$real" "$@" >$desk/winner; "$real" --hold "$@" >$desk/loser
        cat $desk/{known}
        """,
    )
    controller = on_slurm.submit(gated())
    on_slurm.wait_for_starts()
    (winner,), (loser,) = (eventually(lambda n=n: on_slurm.lines(n)) for n in ("winner", "loser"))
    on_slurm.shell(f"scontrol release {loser}")
    eventually(lambda: on_slurm.queue() == [winner])
    on_slurm.until("RUNNING", f"job {winner} is running")
    on_slurm.release()

    assert f"job {loser} is leaving" in controller.wait(0).output
    assert on_slurm.ending() == FINISHED
    assert [job["id"] for job in on_slurm.jobs()] == [winner]
    assert on_slurm.lines("starts") == ["1"]


def test_a_duplicate_that_still_waits_is_cancelled_before_the_end(on_slurm):
    on_slurm.shadow("sbatch", '"$real" "$@" >$desk/winner; exec "$real" --hold "$@"')
    on_slurm.submit(ONCE).wait(0)

    assert on_slurm.queue() == []
    assert [job["id"] for job in on_slurm.jobs()] == on_slurm.lines("winner")
    assert on_slurm.lines("starts") == ["once"]
