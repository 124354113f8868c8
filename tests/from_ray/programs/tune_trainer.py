"""A trainer inside each trial's function, whose reports reach the sweep through a callback."""

import json
import os
import tempfile
from pathlib import Path

import ray.train
import ray.tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.integration.ray_train import TuneReportCallback

STORAGE = os.path.abspath("results")


def per_worker(config):
    workers = ray.train.get_context().get_world_size()
    for epoch in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.txt").write_text(f"lr {config['lr']}, epoch {epoch}")
            ray.train.report(
                {"loss": config["lr"] / epoch, "workers": workers},
                checkpoint=ray.train.Checkpoint.from_directory(folder),
            )


def per_trial(config):
    DataParallelTrainer(
        per_worker,
        train_loop_config=config["train_loop_config"],
        scaling_config=ray.train.ScalingConfig(num_workers=config["num_workers"]),
        run_config=ray.train.RunConfig(
            name=f"inner-{ray.tune.get_context().get_trial_id()}",
            storage_path=STORAGE,
            callbacks=[TuneReportCallback()],
        ),
    ).fit()


results = ray.tune.Tuner(
    per_trial,
    param_space={"num_workers": 2, "train_loop_config": {"lr": ray.tune.grid_search([4, 2])}},
    tune_config=ray.tune.TuneConfig(max_concurrent_trials=1),
    run_config=ray.tune.RunConfig(name="outer", storage_path=STORAGE),
).fit()
best = results.get_best_result(metric="loss", mode="min")

seen = {
    "errors": results.num_errors,
    "config": best.config,
    "metrics": [best.metrics[key] for key in ("loss", "workers", "training_iteration")],
    "model": Path(best.metrics["checkpoint_path"], "model.txt").read_text(),
    "the trial's own checkpoint": best.checkpoint,
    "inner runs": len(list(Path(STORAGE).glob("inner-*"))),
}
print(json.dumps(seen))
