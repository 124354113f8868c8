"""Lightning comes as two packages, whose classes don't mix. `pl` is the one that is in use."""

import importlib
import importlib.util
import os
import sys
from typing import Any

_CHOICE = "RUNWARD_LIGHTNING_PACKAGE"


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


# Workers inherit the choice, since unpickling imports modules in an order of its own.
pl: Any = importlib.import_module(os.environ.get(_CHOICE) or _choose())
os.environ[_CHOICE] = pl.__name__
environments: Any = importlib.import_module(f"{pl.__name__}.plugins.environments")
