"""Reading a config that was edited gives its copy, and the program's own writes are noted."""

import builtins
import io
import os
import sys
from collections.abc import Callable
from functools import cache, update_wrapper
from types import ModuleType
from typing import Any

from runward._store.code.frozen.copies import active

_MOVES = {
    "os.rename": ((0, 2), (1, 3)),
    "os.remove": ((0, 1),),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
    "shutil.rmtree": ((0, 1),),
}
"""For each audit event, the places of a path that it changes and of that path's `dir_fd`."""
_EVENTS = frozenset({"open", "os.truncate", *_MOVES})


class WrappedBuiltin:
    """A wrapper of a built-in function. Like one, it pickles, and is no method in a class."""

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any]) -> None:
        """`call` gets the original, and then the arguments."""
        original = getattr(module, name)
        update_wrapper(self, original)
        self.__module__, self._name = module.__name__, name
        self._original, self._call = original, call

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._original, *arguments, **keywords)

    def __reduce__(self) -> str:
        return self._name


@cache
def serve() -> None:
    builtins.open = io.open = WrappedBuiltin(io, "open", _open)
    io.open_code = WrappedBuiltin(io, "open_code", _open_code)
    for name, call in (("stat", _stat), ("open", _os_open)):
        original = getattr(os, name)
        setattr(os, name, WrappedBuiltin(os, name, call))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(getattr(os, name))
    note_writes()


@cache
def note_writes(applies: Callable[[], bool] = lambda: True) -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and active and applies():
            _note(event, arguments)

    sys.addaudithook(audit)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _MOVES:
        for at, dir_fd in _MOVES[event]:
            if arguments[dir_fd] in (None, -1) and (path := _text(arguments[at])):
                for copies in active:
                    copies.before_moving(path)
        return
    flags = arguments[2] if event == "open" else os.O_WRONLY
    if flags & (os.O_WRONLY | os.O_RDWR) and (path := _text(arguments[0])):
        for copies in active:
            copies.before_write(path, reads_too=flags & (os.O_RDWR | os.O_TRUNC) == os.O_RDWR)


def _text(file: object) -> str:
    """Empty for a descriptor, and for what the function that was given it will refuse."""
    path = os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else ""
    return "" if "\0" in path else path


def _copy(file: object) -> str | None:
    return active[-1].to_read(path) if active and (path := _text(file)) else None


def _open(original: Callable[..., Any], file: Any, *arguments: Any, **keywords: Any) -> Any:
    mode = arguments[0] if arguments else keywords.get("mode", "r")
    is_plain = mode in ("r", "rb", "rt", "br", "tr") and len(arguments) < 7
    # tarfile takes a file's size from one call and its bytes from another.
    is_served = is_plain and not keywords.get("opener") and not _is_called_by("tarfile")
    if is_served and (copy := _copy(file)):  # With an opener, its `name` stays the user's path.
        keywords["opener"] = lambda _, flags: os.open(copy, flags)
    return original(file, *arguments, **keywords)


def _os_open(original: Callable[..., int], path: Any, flags: int, *mode: int, **more: Any) -> int:
    is_plain = not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) and more.get("dir_fd") is None
    return original((is_plain and _copy(path)) or path, flags, *mode, **more)


def _is_called_by(module: str) -> bool:
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_globals.get("__name__") == module


def _open_code(original: Callable[..., Any], path: str) -> Any:
    return original(_copy(path) or path)


def _stat(original: Callable[..., Any], path: Any, **keywords: Any) -> Any:
    """A program that finds its config gone may go on with its defaults."""
    try:
        return original(path, **keywords)
    except FileNotFoundError:
        if keywords.get("dir_fd") is None and (copy := _copy(path)):
            return original(copy)
        raise
