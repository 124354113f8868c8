"""What a clean-up leaves, and what the next run of that name makes of it."""

from pathlib import Path

import pytest

from runward import runs
from runward._store import files
from tests.train.test_cleaning import cli, fit, sweep

pytestmark = pytest.mark.usefixtures("lab")


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_rm_takes_only_runward_s_files_from_the_trackers_folder(lab):
    sweep()
    home = lab.storage / "sweep/trackers"
    mine = {write(home / name) for name in ("my_notes.txt", "trial_00000/notes.json")}
    for name in ("wandb-0123abcd.place", "trial_00000/rank-0.jsonl", "trial_00001/wandb-0a.points"):
        write(home / name)
    (lab.storage / "sweep/trial_00000/outputs").mkdir()
    cli("rm", "sweep")
    assert {*lab.storage.glob("sweep/**/*")} == {*mine, home, home / "trial_00000"}


@pytest.mark.parametrize("is_at_url", [False, True])
def test_a_run_does_not_miss_the_checkpoints_that_gc_has_deleted(lab, is_at_url):
    (bucket := lab.path / "bucket").mkdir()
    settings = {"storage_path": f"local://{bucket}"} if is_at_url else {}
    assert Path(fit("run", **settings).path).exists()
    cli("gc", "run", "--keep", "none")
    fit("run", **settings)
    exported = runs.get("run").export()
    assert (len(exported["attempts"]), exported["warnings"]) == (2, [])


@pytest.mark.parametrize(
    "left", ["trial_00001/outputs/last", "named/tensorboard/a", "job/work/a", "model.pt"]
)
def test_a_new_run_takes_over_nothing_that_rm_has_left(lab, left):
    fit("sweep")
    path = write(lab.storage / "sweep" / left)
    cli("rm", "sweep")
    with pytest.raises(ValueError, match=f"already has '{Path(left).parts[0]}' in it"):
        sweep()
    assert path.read_text() == "mine"
    files.remove(lab.storage / "sweep" / Path(left).parts[0])
    fit("sweep")
    cli("rm", "sweep")
    assert not (lab.storage / "sweep").exists()


def test_a_folder_that_was_prepared_for_a_run_is_used(lab):
    write(lab.storage / "run/slurm.out")
    assert fit("run").status == "FINISHED"
