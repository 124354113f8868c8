"""What makes a run the experiment that it is, and how two experiments differ.

An `Experiment` maps "part:name" to a text, as in `{"config:optimizer/lr": "0.1"}`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from runward._model.spec import Script, TrainSpec
from runward._values.fingerprint import fingerprint, settings
from runward._values.metrics import thaw

Experiment = dict[str, str]
Allowed = bool | tuple[str, ...]
"""The names of what may change, or True for anything."""

GRID = "grid_search"
"""The first line of a grid's text. Each further line is one of its values."""

_OPTION = re.compile(r"--?(?=[^\d.-])([^=]+)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)


class Part(StrEnum):
    CODE = "code"
    """The "function" or the "script", and the "file" that it is in."""
    CONFIG = "config"
    SPACE = "space"
    SEARCH = "search"
    """The "seed" of a sweep, if one was given. Leaving it out later keeps it."""
    ARGUMENT = "argument"
    CONTENT = "content"
    """Of a config file that a script's arguments name."""
    FIELD = "field"
    """Of a dict, dataclass or namespace that the function captures."""
    VARIABLE = "variable"
    """Any other value that it captures."""
    CONTEXT = "context"
    """The "source" text, "command", "process" and "trial" that the run was started from."""

    def key(self, name: str) -> str:
        return f"{self}:{name}"


SEED = Part.SEARCH.key("seed")
_SOURCE, _COMMAND, _PROCESS = map(Part.CONTEXT.key, ("source", "command", "process"))


class Difference(NamedTuple):
    part: Part
    name: str
    old: str | None
    new: str | None
    """None where that experiment has no such thing."""


def described(part: Part, values: Any) -> Experiment:
    return {part.key(name): fingerprint(value) for name, value in settings(values)}


def of_arguments(arguments: Sequence[str]) -> Experiment:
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
    return {
        Part.ARGUMENT.key(name): " ".join(map(fingerprint, words)) or "given"
        for name, words in given.items()
    }


def changes(old: TrainSpec, new: TrainSpec) -> list[Difference]:
    """Format 1 stored no experiment, so its runs are compared by what they did store."""
    if old.experiment and new.experiment:
        return differences(old.experiment, new.experiment)
    # Format 1 showed an OmegaConf config, and a long section, as a short text.
    sections = {key for key, value in (new.config or {}).items() if isinstance(value, dict)}
    unknown = {key for key in sections if isinstance((old.config or {}).get(key), str)}
    return differences(_as_shown(old, unknown), _as_shown(new, unknown))


def _as_shown(spec: TrainSpec, left_out: set[str]) -> Experiment:
    if isinstance(spec.task, Script):
        script = spec.task.argv[0].rpartition("/")[2]
        return {Part.CODE.key("script"): script} | of_arguments(spec.task.argv[1:])
    config = {key: value for key, value in (spec.config or {}).items() if key not in left_out}
    shown = settings(thaw(config))
    return {Part.CODE.key("function"): "a function"} | {
        Part.CONFIG.key(name): "an object" if " at 0x" in str(value) else fingerprint(value)
        for name, value in shown
    }


def differences(old: Experiment, new: Experiment) -> list[Difference]:
    """Neither an edit of the code nor an added grid value is one."""
    found = [difference for difference in _unequal(old, new) if _counts(difference, old, new)]
    if any(difference.part is Part.CODE for difference in found):  # Its variables are others.
        return [each for each in found if each.part not in (Part.FIELD, Part.VARIABLE)]
    return found


def _unequal(old: Experiment, new: Experiment) -> Iterator[Difference]:
    for key in old | new:
        if old.get(key) != new.get(key):
            part, _, name = key.partition(":")
            yield Difference(Part(part), name, old.get(key), new.get(key))


def _counts(difference: Difference, old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    part, name, before, after = difference
    is_edited = old.get(_SOURCE) != new.get(_SOURCE)
    # The same command in a new process gives a variable another value only if that is a time, a
    # temporary folder or the like, or if the code was edited.
    is_deliberate = old.get(_COMMAND) != new.get(_COMMAND) or old.get(_PROCESS) == new.get(_PROCESS)
    if before is None or after is None:
        return part in (Part.CONFIG, Part.SPACE, Part.SEARCH, Part.ARGUMENT) or (
            part is Part.CODE and name != "file"
        )
    match part:
        case Part.CODE if name == "file":  # The same text elsewhere is a project that has moved.
            return is_edited
        case Part.SPACE if after.startswith(f"{GRID}\n"):
            return not {*before.split("\n")} <= {*after.split("\n")}
        case Part.FIELD:
            return is_deliberate or not is_edited
        case Part.VARIABLE:
            return is_deliberate
        case Part.CONTEXT:  # Trials of one sweep that share an inner run would share its result.
            return name == "trial" and before.partition("_")[0] == after.partition("_")[0]
        case _:
            return True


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
    if difference.part is Part.FIELD:  # "lr" allows `args.lr`.
        names.add(difference.name.partition("/")[2])
    return any(_plain(name).startswith(_plain(key)) for name in names for key in allowed)


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").replace(".", "/").lower() + "/"
