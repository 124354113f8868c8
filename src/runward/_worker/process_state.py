"""Setting again, in a worker, what `train/_process_state.py` has found that the program had set."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from runward._os.imports import after_import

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
        after_import(later, lambda module: _set_in(module, later[module.__name__]))
    if "dtype" in state:
        importlib.import_module("torch").set_default_dtype(state["dtype"])
    if "gradients" in state:
        importlib.import_module("torch").set_grad_enabled(False)
    if "log_level" in state:
        importlib.import_module("logging").basicConfig(level=state["log_level"])


def _set_in(module: ModuleType, variables: Iterable[Variable]) -> None:
    for _, name, is_object, value in variables:
        own: Any = getattr(module, name, None)
        if is_object:
            for attribute, each in value.items() if own is not None else ():
                if isinstance(own, type):
                    setattr(own, attribute, each)
                else:
                    vars(own)[attribute] = each  # It may be frozen.
        elif type(own) is type(value) and own is not value and isinstance(value, dict | list | set):
            own.clear()  # Another module may have imported this very object.
            (own.extend if isinstance(own, list) else own.update)(value)
        else:
            setattr(module, name, value)
