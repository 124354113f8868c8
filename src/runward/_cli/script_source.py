"""Finding the script of `runward run`, and seeing what is worth importing before it starts."""

import ast
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import tokenize
from contextlib import suppress

from runward._model.errors import UsageError


def source_of(script: str, form: str, sys_path: list[str]) -> str | None:
    """Return the file of the script or module, if it has one. Raises if it doesn't exist."""
    if form == "program":
        if shutil.which(script) is None:
            raise UsageError(f"there is no program {script!r}, or it isn't executable")
        return None
    if form == "file":
        if not os.path.exists(script):
            raise UsageError(f"there is no script {script!r}. For a program, use --no-python")
        return script
    top = script.partition(".")[0]
    found = importlib.machinery.PathFinder.find_spec(top, sys_path) or importlib.util.find_spec(top)
    if found is None:
        raise UsageError(f"there is no module {top!r}")
    return found.origin if found.submodule_search_locations is None else ""


def preloads(source: str | None) -> tuple[str, ...]:
    """Choose modules to preload. Any import but the standard library and numpy may load torch."""
    from runward.train._shipping import heavy_modules

    if source is None:
        return ()
    imported = {"torch"}
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(source) as file:
        nodes = list(ast.walk(ast.parse(file.read())))
        names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
        names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
        imported = {name.partition(".")[0] for name in names} - {
            *sys.stdlib_module_names,
            "runward",
        }
    return tuple(heavy_modules({"torch"} if imported - {"numpy"} else imported))
