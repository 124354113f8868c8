"""Reading `--param` and `--scheduler`. Nothing that is typed there is ever evaluated."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import nearest
from runward._values.placeholders import NAME, spelled

_CALL = re.compile(r"([A-Za-z_][\w.]*)\s*\((.*)\)", re.DOTALL)
_KEYWORD = re.compile(r"([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,17})", re.ASCII)
_FLOAT = re.compile(r"[-+]?(((0|[1-9]\d*)\.\d*|\.\d+)(e[-+]?\d+)?|[1-9]\d*e[-+]?\d+)", re.I | re.A)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_LISTS = ("choice", "grid_search")
_RANGES = (
    *("uniform", "quniform", "loguniform", "qloguniform", "randn", "qrandn"),
    *("randint", "qrandint", "lograndint", "qlograndint"),
)


@dataclass
class Parameters:
    """A search space, with the values that the script is to get as they were typed."""

    space: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, texts: Iterable[str], *, has_grids: bool) -> "Parameters":
        """Without `has_grids`, a list is a choice."""
        parameters = cls()
        for text in texts:
            name, equals, values = (part.strip() for part in text.partition("="))
            if not (equals and re.fullmatch(NAME, name)):
                raise UsageError(f"--param takes NAME=VALUES, as in depth=2,4,8, not {text!r}")
            if name in parameters.space:
                raise UsageError(f"--param {name} is given twice")
            try:
                parameters.space[name] = parameters._domain(name, values, has_grids)
            except UsageError as error:
                raise UsageError(f"--param {text}: {error}") from None
        return parameters

    def _domain(self, name: str, text: str, has_grids: bool) -> Any:
        from runward import tune

        words, kind = _split(text), "grid_search" if has_grids else "choice"
        if len(words) == 1 and (call := _CALL.fullmatch(text)):
            kind, words = call[1].removeprefix("tune."), _split(call[2]) if call[2].strip() else []
            if kind == "range":
                raise UsageError("list the values, as in 1,2,3, or draw them with randint(1,4)")
            if kind not in _LISTS:
                return called({name: getattr(tune, name) for name in _RANGES}, kind, words)
        if len(words) == 1 and words[0].startswith("[") and words[0].endswith("]"):
            words = _split(words[0][1:-1])
        values = list(map(_value, words))
        if len(set(map(repr, values))) < len(set(words)):  # Such as the versions 3.1 and 3.10.
            values = list(map(_unquoted, words))
        typed = {repr(v): w for v, w in zip(values, words, strict=True) if not isinstance(v, str)}
        # argparse takes -1e-5 for an option, so that is passed as `spelled` has it.
        typed = {key: word for key, word in typed.items() if not re.match("-.*[eE]", word)}
        if odd := {k: word for k, word in typed.items() if word != spelled(name, _value(word))}:
            self.spellings[name] = odd
        return getattr(tune, kind)(values)


def call_of(text: str, functions: Mapping[str, Callable[..., Any]]) -> Any:
    """The result of a call such as "asha(max_t=50)". Its brackets may be left out."""
    call = _CALL.fullmatch(text.strip())
    name, arguments = call.groups() if call else (text.strip(), "")
    return called(functions, name.lower(), _split(arguments) if arguments.strip() else [])


def called(functions: Mapping[str, Callable[..., Any]], name: str, words: list[str]) -> Any:
    if name not in functions:
        raise UsageError(f"there is no {name}(): {nearest(name, list(functions))}")
    pairs = [_KEYWORD.fullmatch(word) for word in words]
    keywords = {pair[1]: _value(pair[2].strip()) for pair in pairs if pair}
    given = [_value(word) for word, pair in zip(words, pairs, strict=True) if not pair]
    try:
        inspect.signature(functions[name]).bind(*given, **keywords)
        return functions[name](*given, **keywords)
    except TypeError as error:
        names = ", ".join(inspect.signature(functions[name]).parameters)
        raise UsageError(f"{name}({names}): {error}") from None


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    words, start, closers = [], 0, list[str]()
    for at, mark in enumerate(text):
        if closers and mark == closers[-1]:
            closers.pop()
        elif closers and closers[-1] in "'\"":
            continue
        elif mark in _CLOSERS or (mark in "'\"" and (closers or not text[start:at].strip())):
            closers.append(_CLOSERS.get(mark, mark))
        elif mark == "," and not closers:
            words.append(text[start:at].strip())
            start = at + 1
    if closers:
        raise UsageError(f"a closing {closers[-1]} is missing")
    if not all(words := [*words, text[start:].strip()]):
        raise UsageError('a value is missing. For an empty one, write ""')
    return words


def _value(word: str) -> Any:
    """A number that would lose something as one, such as 007, stays text."""
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else _WORDS.get(word.lower(), _unquoted(word))


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
