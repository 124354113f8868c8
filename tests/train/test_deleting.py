"""runward deletes only what it made, and doesn't count on what a person has deleted."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from runward import runs, train
from support import eventually
from tests.train.kit import contents, die, fit, is_open, open_gate, pass_gate, saved, start

BEST_TWO = {"num_to_keep": 2, "checkpoint_score_attribute": "score"}


@pytest.fixture(params=["folder", "url"])
def where(request, lab):
    return {"storage_path": f"local://{lab.path}/far"} if request.param == "url" else {}


def on_disk(path):
    return Path(path.removeprefix("local://"))


def manifest_of(folder):
    return folder.parent.parent / "manifests" / f"{folder.name}.json"


def step():
    checkpoint = train.get_checkpoint()
    return int(contents(checkpoint)["step"]) if checkpoint else 0


def one_more_step():
    train.report({"step": (number := step() + 1)}, saved(step=number))


def test_a_person_s_files_outlast_takeovers_and_retention(lab, where):
    first = on_disk(fit(one_more_step, num_to_keep=1, **where).checkpoint.path)
    home, manifest = first.parent, manifest_of(first)
    alike = first.name.replace("00000", "00009", 1)
    for name in ("best_backup", "with_manifest", alike):
        shutil.copytree(first, home / name)
    for name in ("with_manifest", alike):
        shutil.copy(manifest, manifest_of(home / name))
    added = [first / "notes", first / "plots/loss", home / "README", manifest.with_name("my.json")]
    added += [manifest.with_name("my.draft"), lab.storage / "run/staging/mine/file"]
    for path in added:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")

    for _ in range(2):
        result = fit(one_more_step, num_to_keep=1, **where)
    assert [metrics for _, metrics in result.best_checkpoints] == [{"step": 3}]
    assert [path.read_text() for path in added] == ["mine"] * len(added)
    assert sorted(os.listdir(first)) == ["notes", "plots"]
    for name in ("best_backup", "with_manifest", alike):
        assert contents(train.Checkpoint(home / name)) == {"step": "1"}
    assert manifest_of(home / alike).exists()
    assert len(os.listdir(home)) == 6


def test_a_checkpoint_that_was_put_back_after_retention_took_it_stays(where):
    first = on_disk(fit(one_more_step, num_to_keep=1, **where).checkpoint.path)
    shutil.copytree(first, "backup")
    shutil.copy2(manifest_of(first), "backup.json")
    fit(one_more_step, num_to_keep=1, **where)
    assert not first.exists()
    shutil.copytree("backup", first)
    shutil.copy2("backup.json", manifest_of(first))
    assert fit(one_more_step, num_to_keep=1, **where).metrics == {"step": 3}
    assert (first / "step").read_text() == "1"


def test_retention_follows_no_link_that_a_person_put_in_a_checkpoint_s_place():
    first = Path(fit(one_more_step, num_to_keep=1).checkpoint.path)
    first.symlink_to(first.rename("archive").absolute())
    fit(one_more_step, num_to_keep=1)
    assert Path("archive/step").read_text() == "1"


def test_a_commit_that_a_kill_cut_short_is_cleared_away(lab):
    source = """
        import os, tempfile
        from pathlib import Path
        from runward import train

        def loop():
            folder = tempfile.mkdtemp(dir=".")
            Path(folder, "model").write_text("half")
            if not os.path.exists("killed"):
                train.report({}, train.Checkpoint(folder), "cut")

        train.DataParallelTrainer(loop, run_config=train.RunConfig("run")).fit()
        """
    Path("hook").mkdir()
    hook = """
        import os, sys

        def die_before_the_manifest(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith("manifests/cut.json"):
                os.link("runs/run/checkpoints/cut/model", "killed")
                os.kill(os.getpid(), 9)

        sys.addaudithook(die_before_the_manifest)
        """
    lab.write(hook, "hook/sitecustomize.py")
    lab.python(source, PYTHONPATH=str(lab.path / "hook"))
    assert Path("killed").read_text() == "half"
    assert [*lab.storage.glob("run/checkpoints/*"), *lab.storage.glob("run/manifests/*")] == []


@pytest.mark.parametrize("what", ["folder", "files"])
def test_one_that_a_person_deleted_is_neither_listed_nor_resumed_from(lab, where, what):
    fit(one_more_step, **where)
    last = on_disk(fit(one_more_step, **where).checkpoint.path)
    shutil.rmtree(last) if what == "folder" else (last / "step").unlink()

    result = train.Result.from_path(lab.storage / "run")
    assert contents(result.checkpoint) == {"step": "1"}
    assert len(result.best_checkpoints) == len(runs.get("run").export()["checkpoints"]) == 1
    assert last.name not in lab.cli("status", "run").output
    result = fit(one_more_step, **where)
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 2]


def test_one_that_is_deleted_in_a_live_run_loses_its_place_among_the_best(where):
    def loop():
        for score in (9, 5, 1, 2):
            train.report({"score": score}, saved(score=score))
            if score == 5:
                train.get_all_reported_checkpoints()
                open_gate("saved")
                pass_gate("deleted")

    run = start(loop, **BEST_TWO, **where)
    pass_gate("saved")
    shutil.rmtree(on_disk(run.export()["checkpoints"][0]["path"]))
    open_gate("deleted")
    assert [contents(c)["score"] for c, _ in run.result().best_checkpoints] == ["2", "5"]
    assert "checkpoint_000000 is gone" in run.export()["warnings"][0]


def test_a_restart_passes_over_one_that_was_deleted_meanwhile(where):
    def loop():
        if is_open("deleted"):
            return step()
        one_more_step()
        one_more_step()
        pass_gate("deleted")
        return die()

    run = start(loop, **where)
    eventually(lambda: len(run.export()["checkpoints"]) == 2)
    shutil.rmtree(on_disk(run.export()["checkpoints"][1]["path"]))
    open_gate("deleted")
    assert run.result().return_value == 1
    assert [a["checkpoint"] for a in run.export()["attempts"]] == [None, "checkpoint_000000"]


def test_a_listing_that_fails_once_is_not_taken_for_a_deletion(lab, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    listed, failed = LocalFileSystem.ls, set()

    def fail_once(self, path, *arguments, **options):
        name = os.path.basename(path)
        if (
            name in ("manifests", "checkpoints")
            and name not in failed
            and len(os.listdir(path)) > 2
        ):
            failed.add(name)
            raise OSError(errno.EIO, "Input/output error")
        return listed(self, path, *arguments, **options)

    def loop():
        for score in (9, 8, 1, 2):
            train.report({"score": score}, saved(score=score))

    monkeypatch.setattr(LocalFileSystem, "ls", fail_once)
    result = fit(loop, storage_path=f"local://{lab.path}/far", **BEST_TWO)
    assert failed
    assert [metrics["score"] for _, metrics in result.best_checkpoints] == [2, 8, 9]
