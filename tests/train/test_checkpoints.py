import os
import shutil
import tempfile
from pathlib import Path

import pytest

from runward import runs, train
from runward.train import Checkpoint
from runward.train import CheckpointUploadMode as Mode
from runward.train.collective import all_gather, barrier
from support import eventually
from tests.train.kit import contents, die, fit, is_open, open_gate, pass_gate, rank, saved, start


def test_the_ranks_files_merge_under_rank_zeros_metrics(capsys):
    def loop():
        checkpoint = saved(same="for all")
        Path(checkpoint.path, "shards").mkdir()
        Path(checkpoint.path, "shards", str(rank())).write_text("mine")
        train.report({"rank": rank()}, checkpoint if rank() else None)

    ((checkpoint, metrics),) = fit(loop, 3).best_checkpoints
    assert contents(checkpoint) == {"same": "for all", "shards/1": "mine", "shards/2": "mine"}
    assert metrics == {"rank": 0}
    assert "warning" not in capsys.readouterr().err


def test_ranks_that_report_one_folder_get_everyones_newest_files(lab, capsys):
    Path("shared").mkdir()
    Path("shared/1").write_text("last epoch's")

    def loop():
        if rank() == 1:
            pass_gate("copied")
        Path("shared", str(rank())).write_text("new")
        train.report({}, Checkpoint("shared"))

    run = start(loop, 2)
    eventually(lambda: any(path.read_text() for path in lab.storage.glob("run/staging/*/1")))
    open_gate("copied")
    assert contents(run.result().checkpoint) == {"0": "new", "1": "new"}
    assert run.export()["warnings"] == []


def test_a_checkpoint_is_committed_whole_before_report_returns(lab):
    def loop():
        if rank() == 1:
            pass_gate("go")
        train.report({}, saved(**{f"rank{rank()}": 1}))
        open_gate("returned")
        die()

    run = start(loop, 2, max_failures=0)
    eventually(lambda: list(lab.storage.glob("run/staging/*/rank0")))
    assert not is_open("returned")
    assert run.export()["checkpoints"] == list(lab.storage.glob("run/checkpoints/*")) == []
    open_gate("go")
    assert contents(run.result().checkpoint) == {"rank0": "1", "rank1": "1"}


def test_a_checkpoint_that_some_rank_never_reached_leaves_nothing(lab):
    def loop():
        if rank() == 1:
            pass_gate("staged")
            raise ValueError
        train.report({}, saved(half=1))

    run = start(loop, 2)
    eventually(lambda: list(lab.storage.glob("run/staging/*/half")))
    open_gate("staged")
    assert run.result().checkpoint is None
    assert list(lab.storage.rglob("half")) == []


def test_the_reported_folder_can_be_written_again():
    def loop():
        Path("folder").mkdir()
        Path("folder/link").symlink_to(Path("target").absolute())
        for epoch in range(3):
            Path("folder/model").write_text(str(epoch))
            Path("target").write_text(str(epoch))
            train.report({}, Checkpoint("folder"))

    kept = [contents(checkpoint) for checkpoint, _ in fit(loop).best_checkpoints]
    assert kept == [{"model": text, "link": text} for text in "012"]


def test_async_owns_the_folder_and_returns_before_the_commit():
    def loop():
        if rank() == 1:
            pass_gate("returned")
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, str(rank())).write_text("x")
            train.report({}, Checkpoint(folder), checkpoint_upload_mode=Mode.ASYNC)
            is_taken = not os.path.exists(folder)
        open_gate("returned")
        return all_gather(is_taken)

    result = fit(loop, 2)
    assert result.return_value == [True, True]
    assert contents(result.checkpoint) == {"0": "x", "1": "x"}


def test_async_checkpoints_commit_in_order_even_after_the_function_returns():
    def loop():
        for step in range(8):
            checkpoint = saved(**{f"rank{rank()}": step})
            train.report({"step": step}, checkpoint, checkpoint_upload_mode=Mode.ASYNC)

    kept = [(metrics, contents(c)) for c, metrics in fit(loop, 2).best_checkpoints]
    assert kept == [({"step": n}, {"rank0": str(n), "rank1": str(n)}) for n in range(8)]


def test_async_takes_a_folder_from_another_filesystem(tmp_path):
    places = [place for place in ("/dev/shm", "/var/tmp") if os.access(place, os.W_OK)]
    if not (others := [x for x in places if os.stat(x).st_dev != tmp_path.stat().st_dev]):
        pytest.skip("needs a second filesystem")
    with tempfile.TemporaryDirectory(dir=others[0]) as elsewhere:
        folder = shutil.move(saved(model=1).path, elsewhere)
        result = fit(lambda: train.report({}, Checkpoint(folder), None, Mode.ASYNC))
        assert os.listdir(elsewhere) == []
    assert contents(result.checkpoint) == {"model": "1"}


@pytest.mark.parametrize(("mode", "delete"), [(Mode.SYNC, True), (Mode.ASYNC, False)])
def test_the_user_decides_whether_the_folder_is_taken(mode, delete):
    mine = saved(model=1)
    result = fit(lambda: train.report({}, mine, None, mode, delete))
    assert contents(result.checkpoint) == {"model": "1"}
    assert os.path.exists(mine.path) != delete


def test_no_upload_from_the_staging_folder_copies_nothing():
    def loop():
        inodes = []
        for _ in range(2):
            folder = train.get_context().get_staging_dir()
            Path(folder, str(rank())).write_text("huge")
            inodes.append(all_gather(Path(folder, str(rank())).stat().st_ino))
            train.report({}, Checkpoint(folder), checkpoint_upload_mode=Mode.NO_UPLOAD)
        return inodes

    result = fit(loop, 2)
    kept = [Path(checkpoint.path) for checkpoint, _ in result.best_checkpoints]
    assert [[(path / r).stat().st_ino for r in "01"] for path in kept] == result.return_value
    assert {path.parent for path in kept} == {Path(result.path, "checkpoints")}


def test_no_upload_leaves_a_folder_outside_the_run_alone():
    first, second = saved(model=1), saved(model=2)

    def loop():
        for checkpoint in (first, second):
            train.report({}, checkpoint, checkpoint_upload_mode=Mode.NO_UPLOAD)

    result = fit(loop, 2, num_to_keep=1)
    assert result.best_checkpoints == [(second, {})]
    assert contents(first) == {"model": "1"}


def test_storage_behind_a_link_is_still_the_runs_own(lab):
    Path("scratch").mkdir()
    lab.storage.symlink_to(lab.path / "scratch")

    def loop():
        for mode in Mode:
            folder = train.get_context().get_staging_dir()
            train.report({}, Checkpoint(folder) if mode is Mode.NO_UPLOAD else saved(), None, mode)

    kept = [Path(checkpoint.path) for checkpoint, _ in fit(loop, 2).best_checkpoints]
    assert [path.parent for path in kept] == [lab.storage / "run" / "checkpoints"] * 3


def test_a_name_that_is_taken_overwrites_nothing():
    def loop():
        for step in range(2):
            train.report({}, saved(step=step), checkpoint_dir_name="last")

    kept = {Path(c.path).name: contents(c) for c, _ in fit(loop).best_checkpoints}
    assert kept == {"last": {"step": "0"}, "last-1": {"step": "1"}}


def test_a_checkpoint_can_be_reported_again():
    def loop():
        train.report({}, saved(model=1))
        train.report({}, train.get_checkpoint(), checkpoint_upload_mode=Mode.ASYNC)

    assert [contents(c) for c, _ in fit(loop).best_checkpoints] == [{"model": "1"}] * 2


def test_get_checkpoint_follows_the_reports():
    def loop():
        before = train.get_checkpoint()
        barrier()
        train.report({}, saved(model=1) if rank() == 0 else None, None, Mode.ASYNC)
        return all_gather([before, contents(train.get_checkpoint())])

    assert fit(loop, 2).return_value == [[None, {"model": "1"}]] * 2


def test_fit_under_the_same_name_goes_on_from_the_last_checkpoint():
    def loop():
        if checkpoint := train.get_checkpoint():
            return contents(checkpoint)
        return train.report({}, saved(epoch=1))

    assert [fit(loop).return_value for _ in range(2)] == [None, {"epoch": "1"}]


def test_a_checkpoint_carries_metadata_and_can_be_copied_out():
    mine = saved(model=1)
    mine.set_metadata({"a": 1})
    mine.update_metadata({"b": 2})
    checkpoint = fit(lambda: train.report({}, mine)).checkpoint
    copy = Checkpoint(checkpoint.to_directory("copy"))
    assert copy.get_metadata() == {"a": 1, "b": 2}
    assert contents(copy) == contents(mine)


def test_a_runs_folder_can_be_moved(lab):
    def loop():
        if checkpoint := train.get_checkpoint():
            return contents(checkpoint)
        train.report({}, saved(epoch=1))
        open_gate("saved")
        return pass_gate("never")

    run = start(loop)
    pass_gate("saved")
    run.abort()
    moved = Path(run.path).rename(lab.path / "elsewhere")
    checkpoint = train.Result.from_path(moved).checkpoint
    assert Path(checkpoint.path).is_relative_to(moved)
    lab.cli("resume", "./elsewhere")
    assert runs.get(moved).result().return_value == {"epoch": "1"}
    assert os.listdir(lab.storage) == []
