"""Lets the user's own calls of MLflow and W&B continue their runs after a restart."""

import importlib
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from runward._os.imports import after_import
from runward._worker.session import Session

if TYPE_CHECKING:
    from runward._worker.trackers.own_runs import OwnRuns

_ADAPTERS = {"mlflow.tracking.fluent": "mlflow", "wandb.sdk.wandb_init": "wandb"}
"""By the module that starts a client's runs. It is adapted before its names are exported."""


def watch_imports(session: Session) -> None:
    @cache
    def runs() -> "OwnRuns":
        from runward._worker.trackers.own_runs import OwnRuns

        return OwnRuns(session)

    def adapt(module: ModuleType) -> None:
        importlib.import_module(f"{__name__}.{_ADAPTERS[module.__name__]}").adapt(module, runs())

    after_import(_ADAPTERS, adapt)
