"""A workload under runward's trainers."""

import probe
import workloads

from runward import backends, train

config = probe.config() | {"api": "runward.train"}
if config.get("gloo"):
    from runward.train.torch import TorchTrainer as Trainer
else:
    Trainer = train.DataParallelTrainer
Trainer(
    getattr(workloads, config["workload"]),
    train_loop_config=config,
    scaling_config=train.ScalingConfig(num_workers=config["workers"]),
    run_config=train.RunConfig(
        failure_config=train.FailureConfig(max_failures=config.get("restarts", 0)),
        backend=backends.Cluster(**config["cluster"]) if "cluster" in config else "local",
    ),
).fit()
