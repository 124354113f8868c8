"""Saving from one rank and from all, keeping the best, and the three modes of upload."""

import json
import os
import tempfile
from pathlib import Path

import ray.train
from ray.train import Checkpoint, CheckpointConfig, CheckpointUploadMode, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

STORAGE = os.path.abspath("results")


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        return {file.name: file.read_text() for file in sorted(Path(folder).glob("*.txt"))}


def from_rank_zero(config):
    for epoch, accuracy in enumerate(config["accuracies"]):
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                Path(folder, "model.txt").write_text(f"epoch {epoch}")
                checkpoint = Checkpoint.from_directory(folder)
                checkpoint.set_metadata({"epoch": epoch})
            ray.train.report({"epoch": epoch, "accuracy": accuracy}, checkpoint=checkpoint)


best = DataParallelTrainer(
    from_rank_zero,
    train_loop_config={"accuracies": [0.2, 0.9, 0.7, 0.4, 0.3]},
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(
        name="best",
        storage_path=STORAGE,
        checkpoint_config=CheckpointConfig(
            num_to_keep=2, checkpoint_score_attribute="accuracy", checkpoint_score_order="max"
        ),
    ),
).fit()
best.checkpoint.update_metadata({"released": True})


def in_shards():
    rank = ray.train.get_context().get_world_rank()
    left_behind = {}
    for mode in CheckpointUploadMode:
        folder = tempfile.mkdtemp()
        if mode is CheckpointUploadMode.NO_UPLOAD:
            folder = os.path.join(STORAGE, "shards", "written_in_place")
            os.makedirs(folder, exist_ok=True)
        Path(folder, f"shard-{rank}.txt").write_text(mode.name)
        ray.train.report(
            {"mode": mode.name, "rank": rank},
            checkpoint=Checkpoint.from_directory(folder),
            checkpoint_dir_name=f"by_{mode.name}",
            checkpoint_upload_mode=mode,
        )
        reported = ray.train.get_all_reported_checkpoints()
        left_behind[mode.name] = os.path.exists(folder)
    return {
        "left behind": left_behind,
        "reported": [[each.metrics, each.status.name] for each in reported],
        "latest": contents(ray.train.get_checkpoint()),
    }


shards = DataParallelTrainer(
    in_shards,
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(name="shards", storage_path=STORAGE),
).fit()

seen = {
    "latest": contents(best.checkpoint),
    "metadata": best.checkpoint.get_metadata(),
    "kept": [[contents(checkpoint), metrics] for checkpoint, metrics in best.best_checkpoints],
    "most accurate": contents(best.get_best_checkpoint("accuracy", "max")),
    "copied": (Path(best.checkpoint.to_directory("copy")) / "model.txt").read_text(),
    "merged": [contents(checkpoint) for checkpoint, _ in shards.best_checkpoints],
    "folders": [os.path.relpath(each.path, shards.path) for each, _ in shards.best_checkpoints],
    **{f"in the worker: {key}": value for key, value in shards.return_value.items()},
}
print(json.dumps(seen))
