"""The placeholders in a swept command, such as `{lr}`, and how a value is spelled in its place."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from runward._model.errors import UsageError
from runward._values.metrics import flatten

TRIAL, TRIAL_DIR = "trial", "trial_dir"
NAME = r"[^\W\d][\w./-]*"

_OF_PARALLEL = r"\{(?:\.|/|//|/\.|#|%)\}"
_IN_MAP = re.compile(
    rf"\{{(?P<text>\{{\}}|{_OF_PARALLEL})\}}|(?P<item>\{{\}})|(?<!\$)(?P<foreign>{_OF_PARALLEL})"
)
"""An escape such as `{{}}` for the text `{}`, the item's place, or one of GNU parallel's."""
_PLACEHOLDER = re.compile(rf"(?<!\$)(?:\{{(\{{{NAME}\}})\}}|\{{({NAME})\}})")
"""`${name}` is a shell's or Hydra's, and `{{name}}` stands for the text `{name}`."""


def names_in(argv: Iterable[str]) -> list[str]:
    found = (match[2] for word in argv for match in _PLACEHOLDER.finditer(word))
    return list(dict.fromkeys(filter(None, found)))


def own_values(trial: str, folder: os.PathLike[str]) -> dict[str, str]:
    return {TRIAL: trial, TRIAL_DIR: os.fspath(folder)}


def filled(
    argv: Iterable[str], values: Mapping[str, Any], spellings: Mapping[str, Mapping[str, str]]
) -> list[str]:
    """A value is never searched for placeholders itself, and never splits its argument."""
    values = flatten(values) | dict(values)

    def text_for(match: re.Match[str]) -> str:
        if (name := match[2]) is None:
            return match[1]
        if name not in values:
            raise UsageError(f"the command has {{{name}}}, and the trial's config has no {name!r}")
        return spellings.get(name, {}).get(repr(values[name])) or spelled(name, values[name])

    return [_PLACEHOLDER.sub(text_for, word) for word in argv]


def spelled(name: str, value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and repr(value).startswith("-") and "e" in repr(value):
        return f"{Decimal(repr(value)):f}"  # argparse takes -1e-05 for an option.
    if isinstance(value, str | int | float | os.PathLike | None):
        return str(value)
    try:
        return json.dumps(value)
    except TypeError:
        kind = type(value).__name__
        raise UsageError(f"{name!r} is a {kind}, which can't be part of a command") from None


def has_item(word: str) -> bool:
    return any(match["item"] for match in _IN_MAP.finditer(word))


def foreign_in(argv: Iterable[str]) -> str | None:
    """The first of GNU parallel's placeholders, which a map doesn't fill."""
    found = (match["foreign"] for word in argv for match in _IN_MAP.finditer(word))
    return next(filter(None, found), None)


def with_item(argv: Sequence[str], item: Any) -> list[str]:
    """A map's command, with the item in place of each `{}` or, if there is none, at its end."""
    text = spelled("the item", item)

    def text_for(match: re.Match[str]) -> str:
        return text if match["item"] else match["text"] or match[0]

    return [_IN_MAP.sub(text_for, word) for word in argv] + [text] * (not any(map(has_item, argv)))
