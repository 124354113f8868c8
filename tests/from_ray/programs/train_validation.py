"""Validation beside training: its arguments, its metrics, a failure, and a trainer inside it."""

import json
import os
import tempfile
from pathlib import Path

import ray.train
from ray.train import CheckpointConsistencyMode, ValidationConfig, ValidationTaskConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

STORAGE = os.path.abspath("results")


def score_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "weight.txt").read_text())


def evaluate(config):
    return {"score": score_of(config["checkpoint"]), "by": ray.train.get_context().get_world_size()}


def validation_fn(checkpoint, split, how="here"):
    if how == "badly":
        raise RuntimeError("the validation set is missing")
    if how == "here":
        return {"score": score_of(checkpoint), "split": split}
    trainer = DataParallelTrainer(
        evaluate,
        train_loop_config={"checkpoint": checkpoint},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="evaluation", storage_path=STORAGE),
    )
    return trainer.fit().return_value


def train_func():
    plan = [
        (3, True),
        (9, ValidationTaskConfig(fn_kwargs={"split": "test"})),
        (4, False),
        (8, ValidationTaskConfig(fn_kwargs={"how": "badly"})),
        (5, ValidationTaskConfig(fn_kwargs={"how": "with a trainer"})),
    ]
    for epoch, (weight, validation) in enumerate(plan):
        if ray.train.get_context().get_world_rank() != 0:
            ray.train.report({}, None)
            continue
        folder = tempfile.mkdtemp()
        Path(folder, "weight.txt").write_text(str(weight))
        ray.train.report(
            {"epoch": epoch, "score": 0},
            checkpoint=ray.train.Checkpoint.from_directory(folder),
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            validation=validation,
        )
    reported = ray.train.get_all_reported_checkpoints(CheckpointConsistencyMode.VALIDATED)
    return [[each.status.name, each.metrics] for each in reported]


result = DataParallelTrainer(
    train_func,
    validation_config=ValidationConfig(
        fn=validation_fn, task_config=ValidationTaskConfig(fn_kwargs={"split": "dev"})
    ),
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(name="validated", storage_path=STORAGE),
).fit()

seen = {
    "in the worker": result.return_value,
    "kept": [metrics for _, metrics in result.best_checkpoints],
    "best": score_of(result.get_best_checkpoint("score", "max")),
    "metrics": result.metrics,
    "scores in the dataframe": result.metrics_dataframe["score"].tolist(),
    "error": result.error,
}
print(json.dumps(seen))
