"""Reading what format 1 stored. No other module knows an old format."""

import pickle
from pkgutil import resolve_name
from typing import Any

_MOVED = {
    ("runward._controller.callbacks.news", "Stored"): "runward._controller.callbacks.news:Stored",
    (
        "runward._core.checkpoints",
        "CheckpointStatus",
    ): "runward._model.checkpoints:CheckpointStatus",
    ("runward._core.search", "Plan"): "runward._core.children.search:Plan",
    ("runward._core.spec", "Objective"): "runward._model.spec:Objective",
    ("runward._core.spec", "Resources"): "runward._model.spec:Resources",
    ("runward._store.checkpoint", "Checkpoint"): "runward._store.checkpoints.checkpoint:Checkpoint",
    ("runward._store.code", "Call"): "runward._store.code.pickles:Call",
}


class Unpickler(pickle.Unpickler):
    """Finds runward's classes and functions under the names that they had in format 1."""

    def find_class(self, module: str, name: str) -> Any:
        if moved := _MOVED.get((module, name)):
            return resolve_name(moved)
        return super().find_class(module, name)
