"""Ranks that save different files under one name, in a folder and at a URL."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward import train
from runward._core import shards
from runward.train import Checkpoint
from runward.train import CheckpointUploadMode as Mode
from runward.train.collective import all_gather, barrier
from runward.train.torch import TorchTrainer
from tests.train.kit import contents, die, fit, rank, saved


@pytest.fixture(params=["folder", "url"])
def where(request, lab):
    return {"storage_path": f"local://{lab.path}/far"} if request.param == "url" else {}


def tree(files):
    checkpoint = saved()
    for name, text in files.items():
        Path(checkpoint.path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(checkpoint.path, name).write_text(text)
    return checkpoint


def seen_every_way(checkpoint):
    """What it holds, which must be the same however it is read."""
    seen = contents(checkpoint)
    assert contents(Checkpoint(checkpoint.to_directory(f"copy-{rank()}"))) == seen
    assert contents(Checkpoint(checkpoint.path)) == seen
    return seen


def stored_files(checkpoint):
    root = Path(checkpoint.path.removeprefix("local://"))
    return {path.stat().st_ino for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("mode", [Mode.SYNC, Mode.ASYNC])
def test_after_a_kill_each_rank_gets_back_what_it_saved(where, mode):
    def loop():
        if checkpoint := train.get_checkpoint():
            return all_gather(seen_every_way(checkpoint))
        files = {"same": "all", "deep/state": str(min(rank(), 1)), f"only-{rank()}": "x"}
        train.report({}, tree(files), None, mode, validation=True)
        train.get_checkpoint()
        barrier()
        return die() if rank() == 1 else barrier()

    def validate(checkpoint):
        return {"state": contents(checkpoint)["deep/state"]}

    result = fit(loop, 3, validate=validate, **where)
    common = {"same": "all", "only-0": "x", "only-1": "x", "only-2": "x"}
    assert result.return_value == [common | {"deep/state": text} for text in "011"]
    assert result.best_checkpoints[0][1] == {"state": "0"}
    whole = contents(result.checkpoint)
    assert whole.pop(".runward-ranks/index.json")
    others = {f".runward-ranks/{n}/deep/state": "1" for n in (1, 2)}
    assert whole == common | {"deep/state": "0"} | others
    assert len(stored_files(result.checkpoint)) == len(common) + 3


def test_large_files_that_differ_in_one_byte_are_both_kept(where):
    size, at = 65 * 2**20, 5 * 2**20

    def loop():
        checkpoint = saved()
        with Path(checkpoint.path, "shard").open("wb") as file:
            file.truncate(size)
            file.seek(at)
            file.write(str(rank()).encode())
        train.report({}, checkpoint, delete_local_checkpoint_after_upload=True)
        with Path(train.get_checkpoint().path, "shard").open("rb") as file:
            file.seek(at)
            return all_gather(file.read(1).decode())

    assert fit(loop, 2, **where).return_value == ["0", "1"]


def test_one_rank_s_file_can_be_another_s_folder(where):
    files = [{"a": "file", "b/x": "in b"}, {"a/x": "in a", "b": "file"}]

    def loop():
        checkpoint = tree(files[rank()])
        Path(checkpoint.path, "empty").mkdir()
        checkpoint.set_metadata({"rank": rank()})
        train.report({}, checkpoint)
        train.get_checkpoint().update_metadata({"more": rank()})
        assert train.get_checkpoint().get_metadata() == {"rank": rank(), "more": rank()}
        seen = seen_every_way(train.get_checkpoint())
        assert os.listdir(f"copy-{rank()}/empty") == []
        return all_gather({name: seen[name] for name in seen.keys() - {".metadata.json"}})

    assert fit(loop, 2, **where).return_value == files


def test_a_reader_does_not_get_the_draft_of_another_rank_s_metadata(lab, where):
    def loop():
        train.report({}, tree({"state": str(rank())}))
        checkpoint = train.get_checkpoint()
        if rank() == 0:
            [stored] = lab.path.glob("**/checkpoints/*")
            (stored / ".0123456789abcdef.draft").write_text("{")
        barrier()
        return all_gather(seen_every_way(checkpoint))

    result = fit(loop, 2, **where)
    assert result.return_value == [{"state": "0"}, {"state": "1"}]
    assert not list(Path(result.checkpoint.to_directory("whole")).glob("*.draft"))


def test_a_rank_s_files_can_be_listed_and_reported_again_and_retention_takes_them(lab, where):
    def loop():
        train.report({}, saved(state=f"rank {rank()}"))
        for mode in Mode:
            train.report({}, train.get_checkpoint(), None, mode)
        kept = train.get_all_reported_checkpoints()
        return all_gather([contents(each.checkpoint) for each in kept])

    result = fit(loop, 2, num_to_keep=1, **where)
    assert result.return_value == [[{"state": "rank 0"}], [{"state": "rank 1"}]]
    left = [*lab.path.glob("far/**/state"), *lab.storage.rglob("state")]
    assert len({path.stat().st_ino for path in left if path.is_file()}) == 2
    assert len(os.listdir(Path(result.checkpoint.path.removeprefix("local://")).parent)) == 1


def test_another_number_of_workers_gets_no_rank_s_files_unless_it_chooses(where):
    def loop():
        if os.path.exists("choose"):
            return all_gather(contents(train.get_checkpoint(rank=1)))
        train.get_checkpoint()
        return train.report({}, saved(state=rank()))

    fit(loop, 2, **where)
    for workers in (1, 3):
        with pytest.raises(train.TrainingFailedError, match="saved by 2 workers"):
            fit(loop, workers, **where)
    Path("choose").touch()
    assert fit(loop, 3, **where).return_value == [{"state": "1"}] * 3


def test_identical_copies_fit_any_number_of_workers(where):
    def loop():
        if checkpoint := train.get_checkpoint():
            return all_gather(contents(checkpoint))
        return train.report({}, saved(model="same"))

    assert len(stored_files(fit(loop, 2, **where).checkpoint)) == 1
    assert fit(loop, 3, **where).return_value == [{"model": "same"}] * 3


def test_a_copy_of_a_whole_checkpoint_is_not_mixed_with_new_files(where):
    def loop():
        if not os.path.exists("whole"):
            return train.report({}, saved(state=rank()))
        return train.report({}, Checkpoint(shutil.copytree("whole", f"mine-{rank()}")))

    fit(loop, 2, **where).checkpoint.to_directory("whole")
    with pytest.raises(train.TrainingFailedError, match="runward-ranks"):
        fit(loop, 2, name="other", **where)


NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
TREES = st.dictionaries(NAMES, st.sampled_from("12")).map(
    lambda files: {n: v for n, v in files.items() if not files.keys() & {*shards.folders_of(n)}}
)


@given(st.dictionaries(st.integers(0, 3), TREES))
def test_any_ranks_files_fit_in_one_folder_and_come_back(saved_by):
    stored, own = shards.arrange(saved_by)
    versions = {place: saved_by[rank][name] for place, (rank, name) in stored.items()}
    assert len(stored) == len({item for files in saved_by.values() for item in files.items()})
    views = {rank: shards.view(stored, own.get(rank, {})) for rank in saved_by}
    for names in ([*stored, *shards.twins(own)], *views.values()):
        assert not {*names} & {folder for name in names for folder in shards.folders_of(name)}
    for number, files in saved_by.items():
        assert {name: versions[views[number][name]] for name in files} == files


@pytest.mark.parametrize("mode", list(Mode))
def test_each_rank_gets_back_what_it_wrote_in_its_staging_folder(where, mode):
    def loop():
        folder = train.get_context().get_staging_dir()
        Path(folder, "optim.pt").write_text(str(rank()))
        barrier()
        train.report({}, Checkpoint(folder), None, mode)
        return all_gather(contents(train.get_checkpoint()))

    assert fit(loop, 2, **where).return_value == [{"optim.pt": "0"}, {"optim.pt": "1"}]


def test_one_rank_may_report_the_staging_folders_of_all():
    def loop():
        folder = train.get_context().get_staging_dir()
        Path(folder, f"shard-{rank()}").write_text("x")
        train.report({}, Checkpoint(folder) if rank() == 0 else None)

    assert contents(fit(loop, 2).checkpoint) == {"shard-0": "x", "shard-1": "x"}


def test_a_distributed_checkpoint_of_torch_is_whole_from_the_staging_folders():
    def loop():
        import torch
        from torch.distributed import checkpoint as dcp

        state, folder = {f"w{rank()}": torch.ones(2)}, train.get_context().get_staging_dir()
        dcp.save(state, checkpoint_id=folder)
        train.report({}, Checkpoint(folder))
        state = {"w0": torch.zeros(2), "w1": torch.zeros(2)}
        dcp.load(state, checkpoint_id=train.get_checkpoint().path)
        return sum(state.values()).tolist()

    assert fit(loop, 2, cls=TorchTrainer).return_value == [2, 2]
