"""Training with PyTorch Lightning. `docs/frameworks.md` shows how."""

from runward.train._frameworks import without_ray_names
from runward.train.lightning import _package  # noqa: F401 - it says what to install.
from runward.train.lightning._callback import TrainReportCallback
from runward.train.lightning._plugins import DDPStrategy, FSDPStrategy, LightningEnvironment
from runward.train.lightning._prepare import prepare_trainer

__all__ = [
    "DDPStrategy",
    "FSDPStrategy",
    "LightningEnvironment",
    "TrainReportCallback",
    "prepare_trainer",
]

__getattr__ = without_ray_names(
    __name__,
    __all__,
    DeepSpeedStrategy="use Lightning's own DeepSpeedStrategy with runward's LightningEnvironment, "
    "and give the Trainer devices and num_nodes",
)
