"""Keeping the passwords and keys among a module's settings out of the run's folder.

They go to the workers in the environment instead, as the user's own variables do.
"""

import copy
import os
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_PREFIX = "RUNWARD_SECRET_"
_NAME = re.compile(
    r"(pass(word|wd)|secret|(api|access|secret|private)_?key|^_?token"
    r"|(access|api|auth|bearer|bot|github|hf|hub|refresh|session|slack)_?token)$",
    re.IGNORECASE,
)
"""`PAD_TOKEN` and `SORT_KEY` are settings."""
_DATA = re.compile(r".*\.\d+\.\w+=.*|.*\.token=.{,19}", re.IGNORECASE | re.DOTALL)
"""A field of a list's rows, or a token that is too short to be a key."""
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/:@\s]*:([^/\s]+)@")
_MIN_LENGTH = 8
"""A shorter value of a variable, such as `true`, would be found in texts by chance."""
_MAX_DEPTH, _MAX_ITEMS, _MAX_LENGTH = 6, 1000, 10_000


@dataclass
class _Call:
    """Is unpickled as what the function returns."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Hider:
    """Replaces each secret with what reads it from the environment as it is unpickled."""

    def __init__(self) -> None:
        self._variables = {
            text: name
            for name, text in os.environ.items()
            if _NAME.search(name) and len(text) >= _MIN_LENGTH and not name.startswith(_PREFIX)
        }
        """By their values, the user's own variables that hold secrets."""
        self._clean: dict[int, object] = {}
        """By id, what has been searched and has none, or is being searched."""

    def hidden(self, path: str, value: Any, depth: int = _MAX_DEPTH) -> Any:
        """`value` itself if it holds no secret, and otherwise a copy."""
        if type(value) is str:
            return self._text(path, value)
        if not depth or id(value) in self._clean or isinstance(value, type | ModuleType):
            return value
        self._clean[id(value)] = value
        items = self._among(path, value, depth) if isinstance(value, dict | list | tuple) else {}
        attributes = self._among(path, getattr(value, "__dict__", {}), depth)
        if not (items or attributes):
            return value
        del self._clean[id(value)]
        if isinstance(value, tuple):
            return tuple.__new__(type(value), (items.get(*each) for each in enumerate(value)))
        twin = copy.copy(value)
        if twin is value:  # It is pickled by its name, as a function or a logger is.
            return value
        for key, each in items.items():
            (dict if isinstance(value, dict) else list).__setitem__(twin, key, each)
        if attributes:
            vars(twin).update(attributes)
        return twin

    def _among(self, path: str, parts: Any, depth: int) -> dict[Any, Any]:
        if len(parts) > _MAX_ITEMS:
            return {}
        pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
        found = ((key, x, self.hidden(f"{path}.{key}", x, depth - 1)) for key, x in pairs)
        return {key: new for key, old, new in found if new is not old}

    def _text(self, path: str, text: str) -> Any:
        if not (secret := self._secret_in(path, text)):
            return text
        name = _PREFIX + re.sub(r"\W", "_", path).upper()
        os.environ[name] = secret
        own = self._variables.get(secret)
        lookup = _Call(os.getenv, (name, _Call(os.getenv, (own, "")) if own else ""))
        return _Call(str.join, (lookup, text.split(secret)))

    def _secret_in(self, path: str, text: str) -> str | None:
        if len(text) > _MAX_LENGTH or "\0" in text:
            return None
        if _NAME.search(path.rpartition(".")[2]) and not _DATA.fullmatch(f"{path}={text}"):
            return text
        if found := _PASSWORD_IN_URL.search(text):
            return found[1]
        return next((each for each in self._variables if each in text), None)
