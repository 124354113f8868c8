"""Lets the user's own calls of MLflow and W&B continue their runs after a restart."""

import importlib
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING

from runward._worker.session import Session

if TYPE_CHECKING:
    from runward._worker.trackers.own_runs import OwnRuns

_ADAPTERS = {"mlflow.tracking.fluent": "mlflow", "wandb.sdk.wandb_init": "wandb"}
"""By the module that starts a client's runs. It is adapted before its names are exported."""


def watch_imports(session: Session) -> None:
    sys.meta_path.insert(0, _ImportHook(session))


class _ImportHook:
    """An import finder, so that code which uses no tracker pays for none."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _AdaptingLoader(name, spec.loader.path, self)
        return spec

    @cached_property
    def runs(self) -> "OwnRuns":
        from runward._worker.trackers.own_runs import OwnRuns

        return OwnRuns(self._session)


class _AdaptingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, hook: _ImportHook) -> None:
        super().__init__(name, path)
        self._hook = hook

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        adapter = importlib.import_module(f"{__name__}.{_ADAPTERS[self.name]}")
        adapter.adapt(module, self._hook.runs)
