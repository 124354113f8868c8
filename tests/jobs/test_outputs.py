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


def test_two_stars_match_at_any_depth_and_a_link_that_loops_does_no_harm(on_slurm):
    script = "mkdir -p a/b out; touch top.csv a/mid.csv a/b/deep.csv out/kept; ln -s . out/self"
    on_slurm.submit(script, "--output=**/*.csv", "--output=out").wait(0)
    outputs = on_slurm.storage / "job/outputs"
    fetched = {str(path.relative_to(outputs)) for path in outputs.rglob("*") if path.is_file()}
    assert fetched == {"top.csv", "a/mid.csv", "a/b/deep.csv", "out/kept"}


def test_a_file_that_can_t_be_read_is_named_and_the_others_are_fetched(on_slurm):
    script = "mkdir out; echo 1 | tee out/open >out/closed; chmod 0 out/closed"
    assert (
        "less can be read of out/closed" in on_slurm.submit(script, "--output=out").wait(1).output
    )
    assert on_slurm.lines("runs/job/outputs/out/open") == ["1"]
