"""A full disk, debris, and journals that are torn, damaged or too new."""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from survival.kit import (
    contents,
    export,
    fit,
    kill_controller,
    release,
    segments,
    start_gated,
    status,
    steps,
)

from runward import runs


@pytest.fixture
def small_disk(lab):
    lab.storage.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", lab.storage]
    mounted = subprocess.run(command, capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"no tmpfs can be mounted here: {mounted.stderr.strip()}")
    yield lab.storage
    subprocess.run(["umount", "-l", lab.storage], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return disk / "filler"


@pytest.fixture
def unattended(lab):
    """The journal of a run that was killed after its first checkpoint, and is free to finish."""
    kill_controller(lab, start_gated(lab))
    release(lab)
    return segments(lab)[0]


def test_a_checkpoint_that_does_not_fit_ends_the_run_and_harms_no_other(lab, small_disk):
    (small_disk / "filler").write_bytes(bytes(600_000))
    output = fit(
        lab,
        """
        def loop():
            for step in range(saved() + 1, 4):
                with tempfile.TemporaryDirectory(dir=".") as folder:
                    Path(folder, "rank-0").write_text(str(step).ljust(150_000))
                    train.report({"step": step}, train.Checkpoint(folder))

        trainer(loop, workers=1).fit()
        """,
        expect=1,
    )
    assert "No space left on device" in output
    assert "retry_on" not in output
    assert export()["exit_code"]["name"] == "STORAGE_FULL"
    assert [len(data) for data in contents(small_disk / "r" / "checkpoints").values()] == [
        150_000
    ] * 2
    assert not (small_disk / "r" / "staging").exists()
    assert "Free some space" in lab.cli("why", "r").output
    (small_disk / "filler").unlink()
    lab.cli("resume", "r")
    assert steps() == [1, 2, 3]


def test_a_journal_that_cannot_grow_stops_the_workers_and_leaves_the_run_resumable(lab, small_disk):
    source = """
        def loop():
            if saved():
                return
            save(1)
            mark(f"waiting-{rank()}")
            wait_for("go")
            return "a result that needs more room than the journal's last page has" * 200

        trainer(loop).fit()
        """
    controller = start_gated(lab, source)
    filler = fill(small_disk)
    release(lab)
    output = controller.wait(1).output
    assert "the run's storage failed" in output
    assert "runward resume r" in output
    assert "FINISHED" not in output
    assert (status(), steps(), lab.processes()) == ("UNATTENDED", [1], [])

    refused = lab.cli("resume", "r", expect=1).output
    assert "No space left on device" in refused
    assert "Traceback" not in refused
    filler.unlink()
    lab.cli("resume", "r")
    assert (status(), steps()) == ("FINISHED", [1])


def test_an_ending_that_could_not_be_written_is_not_announced(lab):
    output = fit(
        lab,
        """
        from runward._store import files
        write_all = files.write_all

        def full_at_the_end(fd, data):
            if b'"state":"%s"' % b"FINISHED" in bytes(data):
                raise OSError(28, "No space left on device")
            write_all(fd, data)

        files.write_all = full_at_the_end
        trainer(lambda: save(1)).fit()
        """,
        expect=1,
    )
    assert "FINISHED" not in output
    assert status() == "UNATTENDED"
    lab.cli("resume", "r")
    assert (status(), len(export()["attempts"])) == ("FINISHED", 1)


def test_debris_is_cleared_on_resume(lab, unattended):
    folder = lab.storage / "r"
    debris = [
        "staging/1-2-rank-0/weights",
        "checkpoints/checkpoint_000001/rank-0",
        "manifests/.0123.draft",
        "journal/.0123.draft",
        "journal/0123.heartbeat",
        "code/0123.pickle",
    ]
    for name in debris:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("half")
    (folder / "inventory/checkpoint_000001.json").write_text('["rank-0"]')
    with (folder / "metrics" / "rank-0.jsonl").open("a") as metrics:
        metrics.write('{"attempt":1,"half')
    lab.cli("resume", "r")
    assert not [name for name, data in contents(folder).items() if data.endswith(b"half")]
    assert "half" not in (folder / "metrics" / "rank-0.jsonl").read_text()
    assert sorted(os.listdir(folder / "checkpoints")) == ["checkpoint_000000", "checkpoint_000001"]


def test_a_torn_last_line_is_dropped(lab, unattended):
    with unattended.open("a") as journal:
        journal.write('{"run":".","time":17')
    assert status() == "UNATTENDED"
    lab.cli("resume", "r")
    assert steps() == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        b'{"run":".","time":17',
        b"\0\0\xff\xfe",
        b'{"run":".","time":1,"record":{"type":"CheckpointDropped","index":9}}',
    ],
    ids=["cut short", "binary", "impossible"],
)
def test_a_damaged_line_is_named_and_nothing_is_touched(lab, unattended, damage):
    lines = unattended.read_bytes().split(b"\n")
    unattended.write_bytes(b"\n".join([*lines[:3], damage, *lines[4:]]))
    before, complaint = contents(lab.storage), f"{unattended}, line 4, is damaged"
    for command in ("status", "resume", "abort"):
        output = lab.cli(command, "r", expect=1).output
        assert complaint in output
        assert len(output.splitlines()) == 1
    assert complaint in fit(lab, "trainer(gated).fit()", expect=1)
    assert contents(lab.storage) == before


@pytest.mark.parametrize(("later_s", "expect"), [(0, 0), (60, 1)], ids=["unflushed", "flushed"])
def test_zeros_end_a_journal_only_if_they_can_be_a_write_that_was_lost(
    lab, unattended, later_s, expect
):
    *lines, lost, kept, last = unattended.read_bytes().splitlines(keepends=True)
    entry = json.loads(last)
    last = json.dumps(entry | {"time": entry["time"] + later_s}, separators=(",", ":")).encode()
    unattended.write_bytes(b"".join([*lines, bytes(len(lost)), kept, last, b"\n"]))
    assert ("is damaged" if expect else "UNATTENDED") in lab.cli(
        "status", "r", expect=expect
    ).output


def test_an_earlier_segment_that_was_cut_or_lost_is_damage(lab, unattended):
    lab.cli("abort", "r")
    lab.cli("resume", "r")
    second = segments(lab)[1]
    second.write_bytes(second.read_bytes()[:-10])
    assert f"{second}, line " in lab.cli("status", "r", expect=1).output
    second.unlink()
    assert "the file is missing" in lab.cli("status", "r", expect=1).output


def test_what_is_appended_to_a_replaced_segment_is_ignored(lab, unattended):
    lab.cli("resume", "r")
    before = export()
    with unattended.open("a") as journal:
        journal.write('{"run":".","time":1,"record":{"type":"CheckpointDropped","index":0}}\n')
    assert export() == before


def test_a_journal_from_a_newer_version_is_refused(lab, unattended):
    _, rest = unattended.read_text().split("\n", 1)
    unattended.write_text('{"format":3,"owner":"laid out differently"}\n' + rest)
    before = contents(lab.storage)
    for command in ("status", "resume"):
        assert "written by a newer runward, in format 3" in lab.cli(command, "r", expect=1).output
    assert "UNREADABLE" in lab.cli("ls").output
    assert runs.find() == []
    assert contents(lab.storage) == before


def test_a_checkpoint_that_a_person_deleted_is_noted_and_passed_over(lab, unattended):
    shutil.rmtree(lab.storage / "r" / "checkpoints" / "checkpoint_000000")
    assert "checkpoint_000000 is gone from the run's folder" in lab.cli("resume", "r").output
    assert steps() == [1, 2]


def test_trials_that_a_full_disk_failed_are_run_again_by_the_advised_resume(lab, small_disk):
    source = """
        from runward import tune

        def trial(config):
            size = 2_000_000 if config["x"] % 2 and not os.path.exists("freed") else 1
            Path(train.get_context().get_trial_dir(), "predictions").write_bytes(bytes(size))

        def tidy(config):
            try:
                trial(config)
            finally:
                Path(train.get_context().get_trial_dir(), "predictions").unlink()

        space, serial = {"x": tune.grid_search(range(4))}, tune.TuneConfig(max_concurrent_trials=1)
        tune.Tuner(tidy, param_space=space, tune_config=serial, run_config=train.RunConfig("r")).fit()
        """  # noqa: E501
    assert "runward resume r" in fit(lab, source)
    assert (status(), export()["exit_code"]["name"]) == ("ERRORED", "STORAGE_FULL")
    release(lab, "freed")
    lab.cli("resume", "r")
    assert [trial["status"] for trial in export()["trials"]] == ["FINISHED"] * 4
