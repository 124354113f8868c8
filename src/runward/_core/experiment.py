"""What makes a run the experiment that it is, and how two experiments differ.

An `Experiment` maps "part:name" to a text, as in `{"config:optimizer/lr": "0.1"}`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from runward._values.fingerprint import fingerprint, settings

Experiment = dict[str, str]
Allowed = bool | tuple[str, ...]
"""The names of what may change, or True for anything."""

GRID = "grid_search"
"""The first line of a grid's text. Each further line is one of its values."""

_OPTION = re.compile(r"--?(?=[^\d.-])([^=]+)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)


class Part(StrEnum):
    """The kinds of thing that make up an experiment."""

    CODE = "code"
    """The "function" or the "script", and the "file" that it is in."""
    CONFIG = "config"
    SPACE = "space"
    SEARCH = "search"
    """A sweep's "seed", which is kept if it is left out later, and what fixes its scores."""
    ARGUMENT = "argument"
    CONTENT = "content"
    """A digest of a file. It counts if the context lists the file among the run's inputs."""
    FIELD = "field"
    """A field of a dict, dataclass or namespace that the function captures."""
    CLOSURE = "closure"
    """A number such as 0.1 in the closure or the defaults of a function in the config."""
    VARIABLE = "variable"
    """Any other value that the function, or a function in the config, captures."""
    CONTEXT = "context"
    """How the run was started. This decides which of the other differences count."""

    def key(self, name: str) -> str:
        return f"{self}:{name}"


SEED = Part.SEARCH.key("seed")
INPUTS = Part.CONTEXT.key("inputs")
"""The files, one on each line, that the run reads and has not written."""
NAMED = Part.CONTEXT.key("named")
"""The files from which the program may have taken its settings before it started the run."""
SOURCE = Part.CONTEXT.key("source")
"""A digest of the script, or of the function's file."""
PROGRAM = Part.CONTEXT.key("program ")
"""With a path after it, a digest of a script that is not Python, and so has no copy in the run."""
_COMMAND, _PROCESS = map(Part.CONTEXT.key, ("command", "process"))


class Difference(NamedTuple):
    """One thing that two experiments don't share."""

    part: Part
    name: str
    old: str | None
    new: str | None
    """None where that experiment has no such thing."""


def described(part: Part, values: Any) -> Experiment:
    return {part.key(name): fingerprint(value) for name, value in settings(values)}


def of_arguments(arguments: Sequence[str]) -> Experiment:
    return {
        Part.ARGUMENT.key(name): " ".join(map(fingerprint, words)) or "given"
        for name, words in arguments_by_name(arguments).items()
    }


def arguments_by_name(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Options count by name, so their order doesn't. Other arguments count by position."""
    given: dict[str, list[str]] = {}
    option, position = None, 0
    for word in arguments:
        if found := _OPTION.fullmatch(word):
            name, value = found.groups()
            given.setdefault(name, []).extend(() if value is None else [value])
            option = name if value is None else None
        elif found := _OVERRIDE.fullmatch(word):
            given.setdefault(found[1], []).append(word.removeprefix(f"{found[1]}="))
        elif option:
            given[option].append(word)
        else:
            position += 1
            given[str(position)] = [word]
    return given


def differences(old: Experiment, new: Experiment) -> list[Difference]:
    """What makes `new` another experiment. An edit of the code or an added grid value doesn't."""
    found = [difference for difference in _unequal(old, new) if _counts(difference, old, new)]
    if any(difference.part is Part.CODE for difference in found):  # Its variables are others.
        return [each for each in found if each.part not in (Part.FIELD, Part.VARIABLE)]
    return found


def is_edited(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Whether the script, or the file of the function, has another text."""
    scripts = (key for key in old.keys() & new.keys() if key.startswith(PROGRAM))
    return old.get(SOURCE) != new.get(SOURCE) or any(old[key] != new[key] for key in scripts)


def _unequal(old: Experiment, new: Experiment) -> Iterator[Difference]:
    for key in old | new:
        if old.get(key) != new.get(key):
            part, _, name = key.partition(":")
            yield Difference(Part(part), name, old.get(key), new.get(key))


def _counts(difference: Difference, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    part, name, before, after = difference
    if before is None or after is None:
        return part in (Part.CONFIG, Part.SPACE, Part.SEARCH, Part.ARGUMENT) or (
            part is Part.CODE and name != "file"
        )
    match part:
        case Part.CODE if name == "file":  # The same text elsewhere is a project that has moved.
            return is_edited(old, new)
        case Part.SPACE if after.startswith(f"{GRID}\n"):
            return not {*before.split("\n")} <= {*after.split("\n")}
        case Part.CONTENT:
            return name in new.get(INPUTS, "").split("\n")
        case Part.FIELD:
            return not is_edited(old, new) or _has_other_inputs(old, new)
        case Part.VARIABLE:
            return _has_other_inputs(old, new)
        case Part.CONTEXT:  # Trials of one sweep that share an inner run would share its result.
            return name == "trial" and before.partition("_")[0] == after.partition("_")[0]
        case _:
            return True


def _has_other_inputs(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Whether the program was given something else, or is the very process that ran before.

    If not, a variable has another value only if that is a time, a temporary folder or the like,
    or if the code was edited.
    """
    if old.get(_COMMAND) != new.get(_COMMAND) or old.get(_PROCESS) == new.get(_PROCESS):
        return True
    files = map(Part.CONTENT.key, new.get(NAMED, "").split("\n"))
    variables = (key for key in new if key.startswith(Part.CONTEXT.key("$")))
    return any(key in old and old[key] != new.get(key) for key in (*files, *variables))


def setting_of(difference: Difference) -> str:
    """The name by which `allow_changes` allows it."""
    if difference.part is Part.CODE and difference.name == "file":
        return "function"
    return difference.name.removeprefix("train_loop_config/")


def is_allowed(difference: Difference, allowed: Allowed) -> bool:
    """A name also allows all that is nested under it."""
    if isinstance(allowed, bool):
        return allowed
    names = {difference.name, setting_of(difference)}
    if difference.part is Part.CODE:
        names |= {"function", "script"}
    if difference.part in (Part.FIELD, Part.VARIABLE, Part.CLOSURE):  # "lr" allows `args.lr`.
        names |= {difference.name.partition("/")[2], difference.name.rpartition("/")[2]}
    return any(_plain(name).startswith(_plain(key)) for name in names for key in allowed)


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").replace(".", "/").lower() + "/"
