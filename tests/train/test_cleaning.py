"""`runward rm`, `runward gc` and `Run.delete()`."""

import asyncio
import os
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._store import cleaning, files
from runward.jobs import Job, Map
from tests.train import kit

pytestmark = pytest.mark.usefixtures("lab")
SCORED = train.CheckpointConfig(checkpoint_score_attribute="loss", checkpoint_score_order="min")


def loop(config=None):
    for step, loss in enumerate([3, 1, 4, 2]):
        train.report({"loss": loss}, kit.saved(step=step, padding="x" * 100_000))


def fit(name, kept=SCORED, **settings):
    config = train.RunConfig(name, checkpoint_config=kept, **settings)
    return train.DataParallelTrainer(loop, run_config=config).fit()


def losses(name):
    return [each["metrics"]["loss"] for each in runs.get(name).export()["checkpoints"]]


def sweep():
    config = tune.TuneConfig(metric="loss", mode="min", num_samples=2)
    tune.Tuner(loop, tune_config=config, run_config=train.RunConfig("sweep")).fit()


def test_gc_keeps_the_best_and_the_last_and_passes_over_what_it_cannot_judge(lab):
    fit("scored")
    fit("unscored", None)
    sweep()
    assert "give --yes" in lab.cli("gc", expect=2).output
    assert "nothing to delete" in lab.cli("gc", "--older-than", "1h").output
    assert losses("scored") == [3, 1, 4, 2]
    told = lab.cli("gc", "--yes").output
    assert ("Freed 586 KiB" in told, "unscored has a score" in told) == (True, True)
    assert [losses(x) for x in ("scored", "sweep/trial_00001")] == [[1, 2], [1, 2]]
    assert losses("unscored") == [3, 1, 4, 2]
    lab.cli("gc", "unscored", "--yes", expect=2)
    lab.cli("gc", "unscored", "--keep", "last", "--yes")
    assert (losses("unscored"), runs.get("unscored").status) == ([2], "FINISHED")


def test_rm_leaves_nothing_of_any_kind_of_run_but_other_people_s_files(lab):
    home = Path(fit("plain").path).parent
    mine = [Path(fit("mixed").checkpoint.path, "notes"), home / "mixed/logs/attempt-1-tb"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    sweep()
    Map(str, [1], name="map").run()
    Job(["true"], backend="local", name="job").run()
    assert "not the URL" in lab.cli("rm", "memory://elsewhere/plain", "--yes", expect=2).output
    assert "are left in" in lab.cli("rm", "*", "--yes").output
    assert {path for path in home.rglob("*") if path.is_file()} == {*mine}
    assert os.listdir(home) == ["mixed"]


def test_a_live_run_is_refused(lab):
    run = Map(lambda item: kit.pass_gate("go"), [1], name="live").start()
    assert "runward abort live" in lab.cli("rm", "live", "--yes", expect=2).output
    kit.open_gate("go")
    assert run.wait() == "FINISHED"


def test_checkpoints_at_a_url_go_too(lab):
    bucket = lab.path / "bucket"
    bucket.mkdir()
    fit("run", storage_path=f"local://{bucket}")
    lab.cli("gc", "--yes")
    assert losses("run") == [1, 2]
    (bucket / "run/mine").write_text("mine")
    runs.get("run").delete()
    assert [path.name for path in bucket.rglob("*") if path.is_file()] == ["mine"]


def test_a_url_that_is_not_marked_as_the_run_s_is_left_alone_and_that_is_said(lab):
    (bucket := lab.path / "bucket").mkdir()
    fit("run", storage_path=f"local://{bucket}")
    (bucket / "run/.runward").unlink()
    before = sorted(bucket.rglob("*"))
    assert "is not marked as run's" in lab.cli("gc", "run", "--yes", expect=2).output
    assert "nothing is deleted there" in lab.cli("rm", "run", "--yes").output
    assert sorted(bucket.rglob("*")) == before


def test_a_run_can_be_deleted_from_a_notebook_s_event_loop():
    async def cell():
        runs.get("run").delete()

    home = Path(fit("run").path)
    asyncio.run(cell())
    assert not home.exists()


@pytest.mark.parametrize("is_at_url", [False, True])
def test_gc_finishes_a_checkpoint_of_which_a_kill_has_taken_only_the_manifest(lab, is_at_url):
    (bucket := lab.path / "bucket").mkdir()
    result = fit("run", storage_path=f"local://{bucket}" if is_at_url else None)
    home = bucket / "run" if is_at_url else Path(result.path)
    lab.cli("gc", "--yes")
    min(home.glob("manifests/*.json")).unlink()
    assert "1 checkpoint " in lab.cli("gc", "--yes").output
    assert (losses("run"), len(list(home.glob("checkpoints/*/step")))) == ([2], 1)


def test_after_a_kill_at_any_point_the_status_is_true_and_rm_goes_on(monkeypatch):
    home, remove = Path(fit("run").path), files.remove

    def dies(path):
        if not os.path.lexists(path) or files.is_draft(path.name):
            return remove(path)
        remove(path)
        raise KeyboardInterrupt

    monkeypatch.setattr(cleaning.files, "remove", dies)
    kills = 0
    while home.exists():
        assert runs.get("run").export()["status"] == "FINISHED"
        try:
            runs.get("run").delete()
        except KeyboardInterrupt:
            kills += 1
    assert kills > 3
