"""Reading, merging and writing directives: what the schedulers' dialects have in common.

A user's directive is passed on as it was written, or dropped whole because something else sets the
same thing. So options that we have never heard of keep working.
"""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from runward._model.data import Data
from runward._model.errors import UsageError
from runward.schedulers._jobs import Request

_WORD = re.compile(r"""#.*|(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s#])+""")
_TEXT_SETTINGS = ("name", "queue", "account", "qos", "stdout", "stderr", "workdir", "shell")


FLAG = object()


class Option(Data, frozen=True):
    """One option of a directive line."""

    key: str
    """The option's name, such as `--time`, `-q` or `-l h_rt`."""
    value: str
    text: str
    """The whole option, as it is written after the prefix."""


class UserOptions(tuple[Option, ...]):
    """The options that the user wrote."""

    def last(self, *keys: str) -> Option | None:
        return next((option for option in reversed(self) if option.key in keys), None)

    def value(self, *keys: str) -> str:
        return option.value if (option := self.last(*keys)) else ""


class Dialect(ABC):
    """One scheduler's syntax for directives, and their mapping to and from a `Request`."""

    prefix: ClassVar[str]
    settings: ClassVar[Mapping[str, str]]
    """The field of `Request` that each key sets. Keys with the same one replace each other."""
    numbers: ClassVar[Mapping[str, Callable[[str], int]]] = {}
    """The parser of each key whose value is its field's number."""
    additive: ClassVar[frozenset[str]] = frozenset()
    """Keys that, among the user's own directives, add to the others and replace none."""
    unsupported: ClassVar[frozenset[str]] = frozenset()
    """Keys that make the submission block, queue nothing or hide the job's id."""
    reads_whole_script: ClassVar[bool] = False
    start_lines: ClassVar[tuple[str, ...]] = ()
    """Shell lines that end every header."""
    requeueing: ClassVar[str] = "-r y"
    """The option that lets the scheduler run a job again."""

    @abstractmethod
    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        """The options for a request. Each replaces the given ones, and may build on them."""

    def header(self, request: Request, script: str) -> str:
        options = self.merge(request, script)
        for option in options:
            if self.is_unsupported(option):
                raise UsageError(
                    f"runward can't follow a job that has `{self.line(option)}`: remove it"
                )
        lines = [f"#!{_one_line(request.shell or '/bin/sh')}", *map(self.line, options)]
        lines += self.start_lines
        if request.workdir not in (None, ".") and "workdir" not in self.settings.values():
            lines.append(f"cd -- {shlex.quote(request.workdir or '')} || exit 1")
        return "".join(f"{line}\n" for line in lines)

    def read(self, script: str) -> Request:
        return self._request(UserOptions(self._parse_script(script)))

    def read_directives(self, directives: Sequence[str]) -> Request:
        return self._request(UserOptions(self._parse_directives(directives)))

    def appends(self, given: UserOptions) -> bool:
        """Whether the scheduler would add to an output file that exists."""
        return False

    def merge(self, request: Request, script: str = "") -> list[Option]:
        """The request's settings win over its directives, which win over the script's."""
        raw = list(self._parse_directives(request.directives))
        replacing = (option for option in raw if option.key not in self.additive)
        given = UserOptions([*self._not_replaced_by(replacing, self._parse_script(script)), *raw])
        # Where the user has said the same already, their spelling stands.
        same = {
            setting: None
            for setting, value in self._settings_in(given).items()
            if getattr(request, setting) == value and not (setting == "name" and request.token)
        }
        ours = list(self.write(replace(request, **same), given))
        return [*ours, *self._not_replaced_by(ours, given)]

    def is_unsupported(self, option: Option) -> bool:
        return option.key in self.unsupported

    def line(self, option: Option) -> str:
        return f"{self.prefix} {_one_line(option.text)}"

    def split(self, line: str) -> Iterator[Option]:
        """The options on one line. Each takes the words up to the next that starts with a dash."""
        groups: list[list[str]] = []
        for word in _WORD.findall(line):
            if word.startswith("#"):
                break
            if not groups or re.match(r"-\D", word):
                groups.append([])
            groups[-1].append(word)
        for words in groups:
            key, *values = map(_unquote, words)
            yield from self.parse(Option(key, " ".join(values), " ".join(words)))

    def parse(self, option: Option) -> Iterator[Option]:
        """Finish what `split` began, where a key has several spellings or holds several options."""
        yield option

    def quote(self, value: str) -> str:
        """Quote a value. Only Slurm has escapes, and the others' rules differ by version."""
        if re.search(r"""["'#\\]""", value):
            raise UsageError(
                f"a {self.prefix} line can't hold a quote, a # or a \\, as in {value!r}"
            )
        return value if re.fullmatch(r"[\w@%+=:,./-]+", value) else f'"{value}"'

    def option(self, key: str, value: object) -> Option:
        if " " in key:
            flag, resource = key.split()
            return Option(key, str(value), f"{flag} {self.quote(f'{resource}={value}')}")
        joint = "=" if key.startswith("--") else " "
        return Option(key, str(value), f"{key}{joint}{self.quote(str(value))}")

    def options(self, values: Mapping[str, object]) -> Iterator[Option]:
        """Yield an option for each key. One that is None is left out, and `FLAG` has no value."""
        for key, value in values.items():
            if value is not None:
                yield Option(key, "", key) if value is FLAG else self.option(key, value)

    def resources(self, option: Option) -> Iterator[Option]:
        """Split `-l a=1,b=2` into two options, so that one can be replaced without the other."""
        items = re.split(r",(?=[A-Za-z_][\w.-]*(?:=|,|$))", option.value)
        for item in items:
            name, _, value = item.partition("=")
            text = option.text if len(items) == 1 else f"-l {self.quote(item)}"
            yield Option(f"-l {name}", value, text)

    def _request(self, given: UserOptions) -> Request:
        said = given.last(*(key for key, setting in self.settings.items() if setting == "requeue"))
        return Request(
            **self._settings_in(given),
            requeue=said is not None and f"{said.key} {said.value[:1]}".strip() == self.requeueing,
            appends=self.appends(given),
            directives=tuple(option.text for option in given),
        )

    def _parse_directives(self, directives: Sequence[str]) -> Iterator[Option]:
        for line in directives:
            yield from self.split(_one_line(line).strip().removeprefix(self.prefix))

    def _parse_script(self, script: str) -> Iterator[Option]:
        for line in re.split(r"\r?\n", script.removeprefix("\ufeff")):
            if line.startswith(self.prefix):
                yield from self.split(line.removeprefix(self.prefix))
            elif line.strip()[:1] not in ("", "#") and not self.reads_whole_script:
                return

    def _not_replaced_by(
        self, winners: Iterable[Option], options: Iterable[Option]
    ) -> list[Option]:
        taken = {self.settings[o.key] for o in winners if o.key in self.settings}
        return [option for option in options if self.settings.get(option.key) not in taken]

    def _settings_in(self, options: Iterable[Option]) -> dict[str, Any]:
        stated: dict[str, Any] = {}
        for option in options:
            setting = self.settings.get(option.key, "")
            if setting in _TEXT_SETTINGS:
                stated[setting] = option.value or None
            elif option.key in self.numbers:
                stated[setting] = None
                # Whatever else it is (a range, UNLIMITED, a typo) is for the scheduler to judge.
                with suppress(ValueError):
                    stated[setting] = max(self.numbers[option.key](option.value), 0) or None
        return stated


def divide_up(total: int, parts: int) -> int:
    return -(-total // parts)


def base_60(text: str) -> int:
    """Read '1:30' as 90."""
    total = 0
    for part in text.split(":"):
        total = total * 60 + int(part or 0)
    return total


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f]", text):
        raise UsageError(f"a directive can't hold a line break or a control character: {text!r}")
    return text


def _unquote(word: str) -> str:
    with suppress(ValueError):
        return "".join(shlex.split(word))
    return word
