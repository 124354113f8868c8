"""The `__main__` of a worker, and of the children that `multiprocessing` spawns for it.

Plain pickle, which `torch.save` and data loaders use, looks for a script's classes in `__main__`.
A spawned child would get them by running the script again, and so call `fit()` again. It is made
to run this module instead, which loads the same code file as its worker did.
"""

import inspect
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType
from typing import Any

from runward._store.code import pickles
from runward._store.folder import Folder
from runward._worker import process_state

_CODE_FILE = "_RUNWARD_CODE_FILE"


def install(call: pickles.Call, file: Path) -> None:
    if (names := _script_names(call)) or call.process_state:
        vars(sys.modules["__main__"]).update(names, __spec__=ModuleSpec(__name__, None))
        os.environ[_CODE_FILE] = str(file)


def _script_names(call: pickles.Call) -> dict[str, Any]:
    """The function may be one of ours, which is given the script's class or function."""
    bound = getattr(call.function, "keywords", {}).values()
    methods = (each for item in bound if isinstance(item, type) for each in vars(item).values())
    functions = (inspect.unwrap(getattr(call.function, "func", call.function)), *bound, *methods)
    found = (each.__globals__ for each in functions if isinstance(each, FunctionType))
    return next((names for names in found if names.get("__name__") == "__main__"), {})


def _load_in_child() -> dict[str, Any]:
    file = Path(os.environ[_CODE_FILE])
    call = pickles.load(Folder(file.parent.parent), file.name)
    process_state.restore(call.process_state)
    return _script_names(call)


if __name__ == "__mp_main__":
    globals().update(_load_in_child())
