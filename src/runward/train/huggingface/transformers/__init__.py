"""Training with the `Trainer` of Hugging Face Transformers. `docs/frameworks.md` shows how."""

import importlib.util

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    raise ModuleNotFoundError(
        f'{__name__} needs Transformers and Accelerate: pip install "transformers[torch]"',
        name="transformers",
    )

from runward.train._frameworks import without_ray_names
from runward.train.huggingface.transformers._callback import TrainReportCallback
from runward.train.huggingface.transformers._prepare import prepare_trainer

__all__ = ["TrainReportCallback", "prepare_trainer"]

__getattr__ = without_ray_names(__name__, __all__)
