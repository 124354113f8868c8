"""Outputs that show late, or never."""

from jobs.desk import FINISHED


def shows_late(desk, name):
    """Return once runward has begun to wait for this output."""
    desk.until(detail=f"waiting for the filesystem to show {name}")


def test_a_file_and_a_pattern_that_show_late_are_fetched(on_slurm):
    controller = on_slurm.submit("true", "--output=model.bin", "--output=*.csv")
    shows_late(on_slurm, "model.bin")
    on_slurm.write("model.bin", "weights")
    shows_late(on_slurm, "*.csv")
    on_slurm.write("a.csv", "1")
    controller.wait(0)
    assert on_slurm.ending() == FINISHED
    assert sorted(p.name for p in on_slurm.storage.glob("job/outputs/*")) == ["a.csv", "model.bin"]


def test_a_pattern_waits_for_all_that_the_job_saw(on_slurm):
    on_slurm.shadow("timeout", '"$real" "$@"; mv $desk/b.csv $desk/hidden')  # Once it has measured.
    controller = on_slurm.submit("echo 1 >a.csv; echo 2 >b.csv", "--output=*.csv")
    shows_late(on_slurm, "*.csv")
    (on_slurm.path / "hidden").rename(on_slurm.path / "b.csv")
    controller.wait(0)
    assert on_slurm.lines("runs/job/outputs/b.csv") == ["2"]


def test_a_job_that_lacks_a_named_file_fails_and_resume_only_looks_again(on_direct):
    desk = on_direct
    script = "echo once >>starts; echo 1 >there"
    output = desk.submit(script, "--output=there", "--output=model.bin").wait(1).output
    assert desk.ending() == ("ERRORED", "OUTPUT_MISSING")
    assert "the job left no model.bin" in output
    assert "To look for it again" in desk.cli("why", "job").output
    assert desk.lines("runs/job/outputs/there") == ["1"]

    desk.write("model.bin", "weights")
    desk.cli("resume", "job")
    assert desk.ending() == FINISHED
    assert desk.lines("runs/job/outputs/model.bin") == ["weights"]
    assert desk.lines("starts") == ["once"]
