"""`runward rm`, `runward gc` and `Run.delete()`."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from runward import runs, train, tune
from runward._cli import main
from runward._store import files
from runward._store.checkpoints import deleted
from runward._store.code.frozen import copies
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


def cli(*words, expect=0, yes=True):
    result = CliRunner().invoke(main, [*map(str, words), *["--yes"] * yes], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def sweep():
    config = tune.TuneConfig(metric="loss", mode="min", num_samples=2)
    tune.Tuner(loop, tune_config=config, run_config=train.RunConfig("sweep")).fit()


def test_gc_keeps_the_best_and_the_last_and_passes_over_what_it_cannot_judge():
    fit("scored")
    fit("unscored", None)
    sweep()
    assert "give --yes" in cli("gc", expect=2, yes=False)
    assert "nothing to delete" in cli("gc", "--older-than", "1h", yes=False)
    assert losses("scored") == [3, 1, 4, 2]
    told = cli("gc")
    assert ("Freed 586 KiB" in told, "unscored has a score" in told) == (True, True)
    assert [losses(x) for x in ("scored", "sweep/trial_00001")] == [[1, 2], [1, 2]]
    assert losses("unscored") == [3, 1, 4, 2]
    cli("gc", "unscored", expect=2)
    cli("gc", "unscored", "--keep", "last")
    assert (losses("unscored"), runs.get("unscored").status) == ([2], "FINISHED")


def test_rm_leaves_nothing_of_any_kind_of_run_but_other_people_s_files():
    home = Path(fit("plain").path).parent
    mine = [Path(fit("mixed").checkpoint.path, "notes"), home / "mixed/logs/attempt-1-tb"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    sweep()
    Map(str, [1], name="map").run()
    Job(["true"], backend="local", name="job").run()
    assert "not the URL" in cli("rm", "memory://elsewhere/plain", expect=2)
    assert "are left in" in cli("rm", "*")
    assert {path for path in home.rglob("*") if path.is_file()} == {*mine}
    assert os.listdir(home) == ["mixed"]


def test_a_live_run_is_refused():
    run = Map(lambda item: kit.pass_gate("go"), [1], name="live").start()
    assert "runward abort live" in cli("rm", "live", expect=2)
    kit.open_gate("go")
    assert run.wait() == "FINISHED"


def test_checkpoints_at_a_url_go_too(lab):
    bucket = lab.path / "bucket"
    bucket.mkdir()
    fit("run", storage_path=f"local://{bucket}")
    cli("gc")
    assert losses("run") == [1, 2]
    (bucket / "run/mine").write_text("mine")
    runs.get("run").delete()
    assert [path.name for path in bucket.rglob("*") if path.is_file()] == ["mine"]


def test_a_url_that_is_not_marked_as_the_run_s_is_left_alone_and_that_is_said(lab):
    (bucket := lab.path / "bucket").mkdir()
    fit("run", storage_path=f"local://{bucket}")
    (bucket / "run/.runward").unlink()
    before = sorted(bucket.rglob("*"))
    assert "is not marked as run's" in cli("gc", "run", expect=2)
    assert "nothing is deleted there" in cli("rm", "run")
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
    cli("gc")
    min(home.glob("manifests/*.json")).unlink()
    assert "1 checkpoint " in cli("gc")
    assert (losses("run"), len(list(home.glob("checkpoints/*/step")))) == ([2], 1)


def test_a_copy_of_a_run_s_folder_does_not_take_the_original_s_checkpoints_at_a_url(lab):
    (bucket := lab.path / "bucket").mkdir()
    fit("run", storage_path=f"local://{bucket}")
    before, marker = sorted(bucket.rglob("*")), bucket / "run/.runward"
    for name in ("backup", "downloaded"):
        shutil.copytree(lab.storage / "run", lab.storage / name)
    assert "is not marked as backup's" in cli("gc", "backup", expect=2)
    assert "nothing is deleted there" in cli("rm", "backup")
    owner = marker.read_text()
    marker.write_text(json.dumps(json.loads(owner) | {"host": "far", "folder": "/no/such/run"}))
    assert "nothing is deleted there" in cli("rm", "downloaded")
    assert sorted(bucket.rglob("*")) == before
    marker.write_text(owner)
    (lab.storage / "run").rename(lab.storage / "renamed")
    cli("rm", "renamed")
    assert not [path for path in bucket.rglob("*") if path.is_file()]


def test_rm_does_not_go_through_a_link_to_a_run(lab):
    (lab.storage / "test-best").symlink_to(fit("paper").path)
    assert "is a link to" in cli("rm", "test-*")
    assert "is a link to" in cli("rm", "test-best", expect=2)
    assert losses("paper") == [3, 1, 4, 2]
    cli("rm", "*")
    assert os.listdir(lab.storage) == ["test-best"]


def test_rm_stops_when_the_run_is_started_again_under_it(monkeypatch):
    home, note = Path(fit("run").path), deleted.note

    def starts_again(*arguments):
        monkeypatch.setattr(deleted, "note", note)
        note(*arguments)
        fit("run")

    monkeypatch.setattr(deleted, "note", starts_again)
    assert "started again" in cli("rm", "run", expect=1)
    assert losses("run")[:3] == [1, 4, 2]
    assert list(home.glob("code/*.pickle"))


def test_after_a_kill_at_any_point_the_status_is_true_and_rm_goes_on(lab, monkeypatch):
    home = Path(fit("run").path)
    [snapshot] = home.glob("code/*.source")
    whole = len(files.names_below(snapshot))

    def deadly(call):
        def dies(path, *, dir_fd=None):
            call(path, dir_fd=dir_fd)
            if dir_fd is None or path in (copies.INDEX, "000001.jsonl"):  # Not at each source file.
                raise KeyboardInterrupt

        return dies

    for kills in range(100):
        assert len(files.names_below(snapshot)) in (0, whole)
        if (home / "journal").exists():
            assert runs.get("run").export()["status"] == "FINISHED"
        if not os.listdir(lab.storage):
            break
        with monkeypatch.context() as patch:
            for name in ("unlink", "rmdir"):
                patch.setattr(os, name, deadly(getattr(os, name)))
            cli("rm", ("run", "r*", home)[kills % 3], expect=130)
    assert 10 < kills < 99
