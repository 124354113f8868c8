"""Reading a ResultGrid, and restoring a sweep in which a trial failed."""

import json
import os
import tempfile
from pathlib import Path

from ray import tune

STORAGE, MENDED = os.path.abspath("results"), Path("mended").absolute()


def epoch_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "epoch.txt").read_text())


def trainable(config):
    checkpoint = tune.get_checkpoint()
    first = epoch_of(checkpoint) + 1 if checkpoint else 0
    for epoch in range(first, 3):
        if config["curve"] == "fragile" and epoch == 2 and not MENDED.exists():
            raise RuntimeError("not mended yet")
        loss = {"steady": [5, 4, 3], "overfit": [6, 1, 4], "fragile": [9, 8, 2]}[config["curve"]]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch.txt").write_text(str(epoch))
            metrics = {"loss": loss[epoch], "first": first}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def by_curve(results, column):
    return dict(sorted(zip(results["config/curve"], results[column].tolist(), strict=True)))


path = os.path.join(STORAGE, "curves")
seen = {"can restore, before": tune.Tuner.can_restore(path)}
results = tune.Tuner(
    trainable,
    param_space={"curve": tune.grid_search(["steady", "overfit", "fragile"])},
    tune_config=tune.TuneConfig(metric="loss", mode="min"),
    run_config=tune.RunConfig(
        name="curves",
        storage_path=STORAGE,
        checkpoint_config=tune.CheckpointConfig(
            num_to_keep=2, checkpoint_score_attribute="loss", checkpoint_score_order="min"
        ),
    ),
).fit()
best, ever = results.get_best_result(), results.get_best_result("loss", "min", scope="all")
table = results.get_dataframe()
seen |= {
    "counts": [len(results), results.num_terminated, results.num_errors],
    "failed": [result.config for result in results if result.error],
    "the error has the message": "not mended yet" in str(results.errors[0]),
    "path": os.path.relpath(results.experiment_path, STORAGE),
    "best": [best.config, best.metrics["loss"], epoch_of(best.checkpoint)],
    "best ever": [ever.config, ever.metrics["loss"], epoch_of(ever.checkpoint)],
    "its best checkpoint": epoch_of(ever.get_best_checkpoint("loss", "min")),
    "its checkpoints": sorted(epoch_of(checkpoint) for checkpoint, _ in ever.best_checkpoints),
    "its checkpoints' iterations": sorted(
        metrics.get("training_iteration", 0) for _, metrics in ever.best_checkpoints
    ),
    "its history": ever.metrics_dataframe[["training_iteration", "loss"]].values.tolist(),
    "its history has the config": "config/curve" in ever.metrics_dataframe,
    "read back": tune.Result.from_path(best.path).metrics["loss"],
    "last losses": by_curve(table, "loss"),
    "least losses": by_curve(
        results.get_dataframe(filter_metric="loss", filter_mode="min"), "loss"
    ),
    "columns": [name for name in ("trial_id", "time_total_s", "logdir", "pid") if name in table],
    "can restore, after": tune.Tuner.can_restore(path),
    "restored, unfitted": tune.Tuner.restore(path, trainable=trainable).get_results().num_errors,
}

MENDED.touch()
results = tune.Tuner.restore(path, trainable=trainable, resume_errored=True).fit()
best = results.get_best_result()
seen |= {
    "errors once restored": results.num_errors,
    "best once restored": [best.config, best.metrics["first"], best.metrics["training_iteration"]],
}
print(json.dumps(seen))
