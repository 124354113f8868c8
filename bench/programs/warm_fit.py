"""Empty runs of two workers on the Ray cluster at RAY_ADDRESS. The first only warms it up."""

import os
import time

import probe
import ray

config = probe.config()
if config["api"] == "ray.train":
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    where = {}
else:
    from runward import train
    from runward.train import DataParallelTrainer

    where = {"backend": "ray"}


def empty():
    pass


ray.init()
for number in range(1 + config["fits"]):
    started = time.perf_counter()
    DataParallelTrainer(
        empty,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name=f"fit-{number}", storage_path=os.path.join(probe.FOLDER, "runs"), **where
        ),
    ).fit()
    if number:
        probe.note(fit_s=time.perf_counter() - started)
