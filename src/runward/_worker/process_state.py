"""Setting again, in a worker, what `train/_process_state.py` has found that the program had set."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

ProcessState = dict[str, Any]
Variable = tuple[str, str, bool, Any]
"""A module, a name in it, whether only attributes of that were set, and the value or those."""


def restore(state: ProcessState) -> None:
    """No module is imported for this, since one that only the program needs may not load here."""
    later: dict[str, list[Variable]] = defaultdict(list)
    for variable in state.get("variables", ()):
        if module := sys.modules.get(variable[0]):
            _set_in(module, [variable])
        else:
            later[variable[0]].append(variable)
    if later:
        sys.meta_path.insert(0, _ImportHook(later))
    if "dtype" in state:
        importlib.import_module("torch").set_default_dtype(state["dtype"])
    if "gradients" in state:
        importlib.import_module("torch").set_grad_enabled(False)
    if "log_level" in state:
        importlib.import_module("logging").basicConfig(level=state["log_level"])


class _ImportHook:
    """An import finder that sets a module's variables once it has been executed."""

    def __init__(self, variables: dict[str, list[Variable]]) -> None:
        self._variables = variables

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name not in self._variables:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):  # It is made for this one module.
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _set_in(module, self._variables[name])

            loader.exec_module = exec_module
        return spec


def _set_in(module: ModuleType, variables: Iterable[Variable]) -> None:
    for _, name, is_object, value in variables:
        own: Any = getattr(module, name, None)
        if is_object:
            for attribute, each in value.items() if own is not None else ():
                object_set = setattr if isinstance(own, type) else object.__setattr__  # If frozen.
                object_set(own, attribute, each)
        elif type(own) is type(value) and own is not value and isinstance(value, dict | list | set):
            own.clear()  # Another module may have imported this very object.
            (own.extend if isinstance(own, list) else own.update)(value)
        else:
            setattr(module, name, value)
