"""A workload under Ray Train. It is spared its dashboard, and torch where none is needed."""

import os

import probe
import ray
import workloads
from ray import train

config = probe.config() | {"api": "ray.train"}
if config.get("gloo"):
    from ray.train.torch import TorchTrainer as Trainer
else:
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer as Trainer
cpus = max(config["workers"], len(os.sched_getaffinity(0)))
ray.init(address="local", num_cpus=cpus, include_dashboard=False)
Trainer(
    getattr(workloads, config["workload"]),
    train_loop_config=config,
    scaling_config=train.ScalingConfig(num_workers=config["workers"]),
    run_config=train.RunConfig(
        storage_path=os.path.join(probe.FOLDER, "runs"),
        failure_config=train.FailureConfig(max_failures=config.get("restarts", 0)),
    ),
).fit()
