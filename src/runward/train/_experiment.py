"""Describing a function or a script as an experiment, which a run's name then stands for."""

import dis
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from runward._core.experiment import Experiment, Part, described, of_arguments
from runward._values.fingerprint import MAX_DEPTH, MAX_FIELDS, digest, fields, fingerprint, settings
from runward._worker.session import enclosing_trial

MAX_CONFIG_FILE_BYTES = 16 * 1024 * 1024

_THIS_PROCESS = os.urandom(4).hex()
_CONFIG_FILE = re.compile(
    r".*(\.(ya?ml|toml|cfg|conf|ini|gin)|(conf|cfg|param|setting|arg)[^/]*\.json)", re.IGNORECASE
)
"""Matched against "OPTION FILE". Other JSON files are as likely to be a script's output."""


def of_function(function: Callable[..., Any], config: Any) -> Experiment:
    experiment = described(Part.CONFIG, config)
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
    while isinstance(function, partial):
        bound = {f"argument {at}": value for at, value in enumerate(function.args, 1)}
        experiment = described(Part.CONFIG, bound | function.keywords) | experiment
        function = inspect.unwrap(function.func, stop=lambda each: isinstance(each, partial))
    owner = getattr(function, "__self__", None if inspect.isroutine(function) else function)
    body = getattr(function, "__func__", function if owner is None else type(owner).__call__)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    captured = dict(getattr(owner, "__dict__", {}))
    if isinstance(body, FunctionType):
        if body.__name__ == "<lambda>":
            name += f" that uses {', '.join(body.__code__.co_names) or 'no name'}"
            captured["in the lambda"] = body.__code__.co_consts
        experiment |= _of_file(body.__globals__.get("__file__"))
        captured |= _captured(body, set())
    trial = enclosing_trial()
    return experiment | {
        Part.CODE.key("function"): name.rpartition("<locals>.")[2],
        **dict(_of_variables(captured)),
        Part.CONTEXT.key("command"): digest(repr([sys.argv[1:], trial])),
        Part.CONTEXT.key("process"): f"{_THIS_PROCESS}-{os.getpid()}",
        **({Part.CONTEXT.key("trial"): trial} if trial else {}),
    }


def of_script(script: str, file: str | None, arguments: Sequence[str]) -> Experiment:
    """`file` is the script's or the module's own, if it has one."""
    experiment = {Part.CODE.key("script"): fingerprint(os.path.basename(script))}
    for option, word in zip(("", *arguments), arguments, strict=False):
        name = word.partition("=")[2] or word
        hint = (option if option.startswith("-") and name == word else "") + " " + word
        if _CONFIG_FILE.fullmatch(hint) and (text := _digest_of(name)):
            experiment[Part.CONTENT.key(os.path.normpath(name))] = text
    return experiment | _of_file(file) | of_arguments(arguments)


def _of_file(file: str | None) -> Experiment:
    """Code that has no file, as in a notebook, is known by the folder that it runs in."""
    path = os.path.realpath(file if file and os.path.exists(file) else ".")
    return {
        Part.CODE.key("file"): path.encode(errors="backslashreplace").decode(),
        Part.CONTEXT.key("source"): _digest_of(path) or digest(path),
    }


def _digest_of(path: str) -> str | None:
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_CONFIG_FILE_BYTES:
            text = Path(path).read_text(encoding="utf-8-sig", errors="backslashreplace")
            return digest(text.strip())
    return None


def _captured(function: FunctionType, seen: set[FunctionType]) -> dict[str, Any]:
    """The variables that a function reads, itself or through others of its module."""
    if function in seen or "-packages/" in function.__code__.co_filename:
        return {}
    seen.add(function)
    known = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            known[name] = cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    captured = {each.name: each.default for each in parameters if each.default is not each.empty}
    for name, key in _reads(function.__code__, set(function.__code__.co_freevars)):
        if name not in known or name.startswith("__"):
            continue
        value = known[name]
        if key in (own := fields(value) or {}):
            captured[f"{name}/{key}"] = own[key]
            continue
        captured[name] = value
        if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            captured = _captured(value, seen) | captured
    return captured


def _reads(code: CodeType, free: set[str]) -> Iterator[tuple[str, str | None]]:
    """Each outer name that the code loads, with the field that it then takes, as in `args.lr`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in pairwise(steps):
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free):
            takes_field = following.opname in ("LOAD_ATTR", "LOAD_CONST")
            yield step.argval, following.argval if takes_field else None
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _reads(inner, free & set(inner.co_freevars))


def _of_variables(captured: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Only settings count. A model or a dataset may well be drawn afresh at each start."""
    for name, value in settings(captured):
        if _is_setting(value, MAX_DEPTH):
            text = fingerprint(value)
            is_public = isinstance(value, int | float | None) or callable(value)
            part = Part.FIELD if "/" in name else Part.VARIABLE
            yield part.key(name), text if is_public else digest(text)  # Text may be a password.


def _is_setting(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple):
        is_small = depth > 0 and len(value) <= MAX_FIELDS
        return is_small and all(_is_setting(item, depth // 2) for item in value)
    return isinstance(value, int | float | str | None | Enum | os.PathLike | type | FunctionType)
