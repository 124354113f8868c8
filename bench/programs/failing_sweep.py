"""Ten trials of four workers, which all raise."""

import time

from runward import tune
from runward.train import DataParallelTrainer, FailureConfig, RunConfig, ScalingConfig


def failing_fn(config):
    time.sleep(1)
    raise RuntimeError("I am failing")


trainer = DataParallelTrainer(
    train_loop_per_worker=failing_fn,
    scaling_config=ScalingConfig(num_workers=4),
    run_config=RunConfig(failure_config=FailureConfig(fail_fast=False)),
)
tune.Tuner(trainer, tune_config=tune.TuneConfig(num_samples=10)).fit()
