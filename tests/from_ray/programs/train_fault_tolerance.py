"""A worker that is killed, an exception, and a second fit() under the same name."""

import json
import os
import signal
import tempfile
from pathlib import Path

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

STORAGE = os.path.abspath("results")


def train_func(config):
    starts, first = [], 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = json.loads(Path(folder, "state.json").read_text())
        starts, first = state["starts"], state["epoch"] + 1
    starts.append(first)
    rank = ray.train.get_context().get_world_rank()
    for epoch in range(first, 4):
        if epoch == 2 and first == 0 and rank == 1:
            ray.train.get_all_reported_checkpoints()
            if config["trouble"] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bad batch")
        if epoch == 2 and first == 0:
            ray.train.get_all_reported_checkpoints()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps({"epoch": epoch, "starts": starts}))
            saved = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
            ray.train.report({"epoch": epoch, "starts": starts}, checkpoint=saved)


def fit(name, trouble, max_failures):
    trainer = DataParallelTrainer(
        train_func,
        train_loop_config={"trouble": trouble},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=STORAGE,
            failure_config=ray.train.FailureConfig(max_failures=max_failures),
        ),
    )
    try:
        return trainer.fit().metrics
    except ray.train.TrainingFailedError as error:
        if not isinstance(error, ray.train.WorkerGroupError):
            raise
        failures.update(error.worker_failures)
        return {"failed ranks": list(error.worker_failures)}


failures = {}
seen = {
    "killed, with a budget": fit("killed", "kill", max_failures=1),
    "raised, with a budget": fit("raised", "raise", max_failures=1),
    "raised, with none": fit("again", "raise", max_failures=0),
    "the failure has the message": "a bad batch" in str(failures[1]),
    "the failure is an exception": isinstance(failures[1], Exception),
    "fitted again": fit("again", "raise", max_failures=0),
}
print(json.dumps(seen))
