"""A worker's children: Python is served the snapshot too, and other programs are watched."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

from runward._store.code.frozen import hydra_folders, imports, opening
from runward._store.code.frozen.copies import Copies, active, load, read

_VARIABLE = "_RUNWARD_SNAPSHOT"
_BEGAN = "_RUNWARD_COMMAND_BEGAN"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_PYTHON = re.compile(r"python[\d.]*")
_WORD = re.compile(r"[^\s=@'\"<>|;&\0]+")
_OUTPUT = re.compile(r"(?:>\s*|\btee +(?:-a +)?| -[oO] +| --out[\w-]*[= ])([^\s;&|]+)")
_COPY = re.compile(r"\b(?:cp|mv|ln|rsync|sed -i)\b[^;&|\n]* ([^\s;&|]+)")


def serve(copies: Copies) -> None:
    """Serve this process, and every Python that inherits its environment."""
    imports.serve(copies)
    opening.serve()
    _watch_commands()
    os.environ[_VARIABLE] = f"{copies.attempt} {copies.mirror}"
    os.environ["PYTHONPATH"] = _with_startup(os.environ.get("PYTHONPATH", ""))


def _with_startup(python_path: str) -> str:
    others = [entry for entry in python_path.split(os.pathsep) if entry != _STARTUP]
    return os.pathsep.join([_STARTUP, *(others if python_path else ())])


def start_child() -> None:
    """Called as a child's Python starts."""
    hydra_folders.watch()
    attempt, _, mirror = os.environ.get(_VARIABLE, "").partition(" ")
    if not mirror or (copies := load(mirror, attempt)) is None:
        return
    serve(copies)
    if began := os.environ.pop(_BEGAN, None):  # A shell script may have made our configs.
        copies.log_command(began, time.time())
    # Python reads its script by itself, so an edited one has to be started in another way.
    if sys.argv[0].endswith(".py") and copies.to_read(sys.argv[0]):
        options = sys.orig_argv[: -len(sys.argv)]
        call = f"import {__name__} as m; m.run_as_main()"
        os.execv(sys.executable, [*options, "-c", call, *sys.argv])


def run_as_main() -> None:
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    run_file(os.path.abspath(sys.argv[0]))


def run_file(path: str) -> None:
    """As `python` does. `runpy` would put `path` in place of the `sys.argv[0]` that was typed."""
    if (text := imports.frozen_text(path)) is None:
        with open(path, "rb") as file:
            text = file.read()
    imports.quote(path, text)
    compiled = compile(text, path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    exec(compiled, vars(main))


def run_program(argv: Sequence[str]) -> NoReturn:
    """Exec a program. Its end is not seen, so it may write its outputs at any time from now."""
    if _check(argv):
        os.environ[_BEGAN] = _start_of(argv)
        active[-1].log_command(os.environ[_BEGAN], math.inf)
    os.execvp(argv[0], list(argv))


def _check(command: Any, cwd: Any = None) -> bool:
    """Refuse to hand an edited file to a program. Returns False if all of it is Python."""
    parts = _parts(command)
    text = " ".join(parts)
    words = _WORD.findall(_OUTPUT.sub("", text))
    pythons = [bool(_PYTHON.fullmatch(os.path.basename(word))) for word in words]
    if not active or not words:
        return False
    if not any(pythons):
        folder = os.fsdecode(cwd or "")
        active[-1].before_command([os.path.join(folder, w) for w in words if not w.endswith(".py")])
    return not pythons[0] or (len(parts) == 1 and bool(re.search("[>|;&]", text)))


def _parts(command: Any) -> list[str]:
    parts = command if isinstance(command, list | tuple) else [command]
    return [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]


def _start_of(command: Any) -> str:
    """The time, and the names of the files that a command or its shell script says it writes."""
    text = " ".join(_parts(command))
    words = _WORD.findall(text)
    for at, word in enumerate(words):
        if word.endswith((".sh", ".bash")) and os.path.isfile(word):
            script = (read(word) or b"").decode(errors="replace")
            for number, argument in enumerate(words[at : at + 10]):
                script = script.replace(f"${number}", argument)
            text += f"\n{script}"
    targets = _WORD.findall(" ".join(_OUTPUT.findall(text) + _COPY.findall(text)))
    return " ".join([str(time.time()), *map(os.path.basename, targets)])


@contextmanager
def _starting(command: Any, cwd: Any = None) -> Iterator[str | None]:
    """Yields `_start_of` the command, if it is one whose writes can't be seen."""
    began = _start_of(command) if _check(command, cwd) else None
    if began:
        os.environ[_BEGAN] = began
    try:
        yield began
    finally:
        with suppress(KeyError):
            del os.environ[_BEGAN]


def _log(began: str | None) -> None:
    for copies in active if began else ():
        copies.log_command(began or "", time.time())


def _system(original: Callable[[Any], int], command: Any) -> int:
    with _starting(command) as began:
        status = original(command)
    _log(began)
    return status


@cache
def _watch_commands() -> None:
    popen: Any = subprocess.Popen
    start, wait = popen.__init__, popen.wait

    @wraps(start)
    def starting(process: Any, args: Any, *more: Any, **options: Any) -> None:
        with _starting(args, options.get("cwd")) as process._runward_began:
            if _VARIABLE in (env := options.get("env") or {}):
                path = _with_startup(os.fsdecode(env.get("PYTHONPATH", "")))
                options["env"] = {**env, "PYTHONPATH": path, _BEGAN: os.environ.get(_BEGAN, "")}
            start(process, args, *more, **options)

    @wraps(wait)
    def waiting(process: Any, *arguments: Any, **options: Any) -> Any:
        returncode = wait(process, *arguments, **options)
        _log(vars(process).pop("_runward_began", None))
        return returncode

    popen.__init__, popen.wait = starting, waiting
    os.system = opening.WrappedBuiltin(os, "system", _system)
