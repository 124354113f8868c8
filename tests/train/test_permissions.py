import os
from pathlib import Path

import pytest

from runward import train
from tests.train.kit import open_gate, pass_gate, rank, saved, start


@pytest.fixture
def _open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def writable_by_others(root):
    """Those that vanish while we look, as a heartbeat's drafts do, don't count."""
    found = []
    for folder, _, names in os.walk(root):
        for path in (Path(folder), *(Path(folder, name) for name in names)):
            try:
                found += [path] * bool(path.lstat().st_mode & 0o022)
            except FileNotFoundError:
                continue
    return found


@pytest.mark.usefixtures("_open_umask")
def test_no_file_of_a_run_is_writable_by_others(lab):
    def loop():
        print("something for the log")
        for mode in train.CheckpointUploadMode:
            staged = mode is train.CheckpointUploadMode.NO_UPLOAD
            folder = train.get_context().get_staging_dir() if staged else saved().path
            Path(folder, f"rank{rank()}").mkdir()
            Path(folder, f"rank{rank()}", "model").write_text("weights")
            train.report({}, train.Checkpoint(folder), None, mode, validation=True)
        train.get_all_reported_checkpoints()
        open_gate("saved")
        pass_gate("never")

    run = start(loop, 2, validate=lambda _: print("and this log") or 1 / 0)
    pass_gate("saved")
    checkpoint = train.Result.from_path(run.path).checkpoint
    checkpoint.set_metadata({"note": "added later"})
    with checkpoint.as_directory():
        assert writable_by_others(lab.storage) == []
    run.abort()
    assert len(list(lab.storage.glob("run/checkpoints/*/*/model"))) == 6
    assert writable_by_others(lab.storage) == []
