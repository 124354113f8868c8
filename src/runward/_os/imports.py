"""Changing a module as it is imported, so that a process which never imports it pays nothing."""

import sys
from collections.abc import Callable, Container, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


def after_import(names: Container[str], change: Callable[[ModuleType], None]) -> None:
    """Call `change` with each of these modules once it has run, before its importer gets it."""
    sys.meta_path.insert(0, _Finder(names, change))


class _Finder:
    def __init__(self, names: Container[str], change: Callable[[ModuleType], None]) -> None:
        self._names, self._change = names, change

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):  # It is made for this one module.
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._change(module)

            loader.exec_module = exec_module
        return spec
