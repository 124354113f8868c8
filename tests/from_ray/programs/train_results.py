"""What a Result holds, here and when read back, with the context, collectives and a callback."""

import json
import os
import tempfile
from pathlib import Path

import ray.train
from ray.train import Result, UserCallback
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

STORAGE, HEARD, HOME = os.path.abspath("results"), Path("heard.txt").absolute(), os.getcwd()


class Listener(UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        name = run_context.get_run_config().name
        with HEARD.open("a") as file:
            print(name, [each["rank"] for each in metrics], checkpoint is not None, file=file)


def train_func():
    context = ray.train.get_context()
    rank = context.get_world_rank()
    seed = broadcast_from_rank_zero(41 if rank == 0 else None)
    barrier()
    for step in range(4):
        metrics = {"step": step, "rank": rank, "loss": {"train": seed - step}}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"{rank}.txt").touch()
            saved = ray.train.Checkpoint.from_directory(folder) if step % 2 == 0 else None
            ray.train.report(metrics, checkpoint=saved)
    return {
        "name": context.get_experiment_name(),
        "sizes": [context.get_world_size(), context.get_local_world_size()],
        "ranks": [rank, context.get_local_rank(), context.get_node_rank()],
        "preempted": ray.train.get_preemption_info(),
        "in the caller's directory": os.getcwd() == HOME,
    }


result = DataParallelTrainer(
    train_func,
    scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1}),
    run_config=ray.train.RunConfig(name="run", storage_path=STORAGE, callbacks=[Listener()]),
).fit()
restored = Result.from_path(result.path)

seen = {
    "path": os.path.relpath(result.path, STORAGE),
    "error": result.error,
    "metrics": result.metrics,
    "columns": sorted(result.metrics_dataframe.columns),
    "steps in the dataframe": result.metrics_dataframe["step"].tolist(),
    "kept": [metrics["step"] for _, metrics in result.best_checkpoints],
    "read back alike": [
        restored.metrics == result.metrics,
        restored.checkpoint.path == result.checkpoint.path,
        len(restored.best_checkpoints) == len(result.best_checkpoints),
    ],
    "heard": HEARD.read_text().splitlines(),
    **result.return_value,
}
print(json.dumps(seen))
