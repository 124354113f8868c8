"""The spec of a script: finding it, and seeing what is worth importing before it starts."""

import ast
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import tokenize
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from runward._model.errors import UsageError
from runward._model.spec import Script, TrainSpec
from runward._store.code.source import Source
from runward._values.placeholders import names_in
from runward.train._backends import origin_of, runs_here
from runward.train._experiment import of_script, of_start
from runward.train._shipping import heavy_modules

_REPORTERS = ("report", "TrainReportCallback", "TuneReportCheckpointCallback")
_WITHOUT_TORCH = {"numpy", "yaml", "mlflow", "wandb"}


def with_script(
    settings: TrainSpec, task: Script, *, snapshot: bool, named: Iterable[object] = ()
) -> tuple[TrainSpec, list[Source]]:
    """Put the script in place of the task in `settings`. `named` may have paths of its inputs."""
    script, *arguments = task.argv
    first = os.path.dirname(os.path.realpath(script)) if task.form == "file" else os.getcwd()
    sys_path = [first, *sys.path[0 if sys.flags.safe_path else 1 :]]
    is_sent, file = "site" in settings.backend, None
    try:
        file = (
            None
            if task.form == "program" and names_in([script])
            else _source_of(script, task.form, sys_path)
        )
    except UsageError:  # It may be on the other host alone, unless it would be in the project.
        if not is_sent or (task.form == "file" and not os.path.isabs(script)):
            raise
    portable, nodes = not runs_here(settings.backend), _nodes_of(file)
    origin, source = origin_of(
        sys_path,
        portable=portable,
        snapshot=snapshot,
        arguments=(*task.argv, *named),
        is_sent=is_sent,
    )
    if task.printout and nodes and _calls_report(nodes):
        task = replace(task, printout=replace(task.printout, is_read=False))
    spec = replace(
        settings,
        task=task,
        origin=origin,
        preload=() if file is None else _preloads(nodes, first),
        experiment=of_script(script, file, arguments, source) | of_start(settings),
    )
    return spec, source


def script_of(argv: Sequence[str]) -> Script:
    """A script of this Python's is forked from the warm server. Anything else is a program."""
    first, *rest = argv
    if first.endswith(".py") and not names_in([first]):
        return Script(tuple(argv))
    rest = rest[1:] if rest[:1] == ["-u"] else rest
    form: Any = "module" if rest[:1] == ["-m"] else "file"
    rest = rest[1:] if form == "module" else rest
    is_plain = rest and not rest[0].startswith("-") and not names_in(rest[:1])
    return (
        Script(tuple(rest), form)
        if is_plain and _is_ours(first)
        else Script(tuple(argv), "program")
    )


def _is_ours(program: str) -> bool:
    """Environments share an interpreter through links, and differ in the folder of the link."""
    if not re.fullmatch(r"python[\d.]*", os.path.basename(program)):
        return False
    if (found := shutil.which(program)) is None:
        return program in ("python", "python3")
    folders = (os.path.dirname(os.path.abspath(path)) for path in (found, sys.executable))
    return os.path.samefile(*folders) and os.path.samefile(found, sys.executable)


def _source_of(script: str, form: str, sys_path: list[str]) -> str | None:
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


def _nodes_of(source: str | None) -> list[ast.AST] | None:
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(source or "") as file:
        return list(ast.walk(ast.parse(file.read())))
    return None


def _imports(nodes: list[ast.AST]) -> list[str]:
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    return names + [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]


def _preloads(nodes: list[ast.AST] | None, folder: str) -> tuple[str, ...]:
    """Choose modules to preload. A library of which nothing is known may load torch."""
    imported = {"torch"} if nodes is None else _libraries(nodes, folder, set())
    return tuple(heavy_modules({"torch"} if imported - _WITHOUT_TORCH else imported))


def _libraries(nodes: list[ast.AST], folder: str, seen: set[str]) -> set[str]:
    """What a file imports, also through the modules beside the script."""
    names = {name.partition(".")[0] for name in _imports(nodes)} - seen
    if "torch" in names:
        return {"torch"}
    seen |= names
    found = set()
    for name in names - {*sys.stdlib_module_names, "runward"}:
        own = _nodes_of(f"{folder}/{name}.py")
        found |= {name} if own is None else _libraries(own, folder, seen)
    return found


def _calls_report(nodes: list[ast.AST]) -> bool:
    ours = [name for name in _imports(nodes) if name.partition(".")[0] == "runward"]
    called = (node.func for node in nodes if isinstance(node, ast.Call))
    names = {getattr(each, "attr", None) or getattr(each, "id", None) for each in called}
    names -= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return bool(ours) and not names.isdisjoint(_REPORTERS)
