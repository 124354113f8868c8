"""Lightning comes as two packages, whose classes don't mix. `pl` is the one that is in use."""

import importlib
import importlib.util
import sys
from typing import Any


def _choose() -> str:
    if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
        return "pytorch_lightning"
    if importlib.util.find_spec("lightning"):
        return "lightning.pytorch"
    if importlib.util.find_spec("pytorch_lightning"):
        return "pytorch_lightning"
    raise ModuleNotFoundError(
        "runward.train.lightning needs PyTorch Lightning: pip install lightning", name="lightning"
    )


pl: Any = importlib.import_module(_choose())
environments: Any = importlib.import_module(f"{pl.__name__}.plugins.environments")
