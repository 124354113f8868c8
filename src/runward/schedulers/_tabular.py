"""What the built-in schedulers share: refusals, blame and choices, each driven by a table."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

from runward._model.exit_codes import Exit, ExitCode
from runward.schedulers._directives import Dialect, Option
from runward.schedulers._jobs import Request
from runward.schedulers._replies import QueueFull, SchedulerError, frame, summary, unframe
from runward.schedulers._scheduler import Scheduler

T = TypeVar("T")

Rules = Sequence[tuple[Exit | type[QueueFull] | None, str]]
"""Patterns for a failed submission's reply. The first match decides, and None means "try again".

Outages come first: whatever else a reply says, if the connection failed the job may have got in.
"""

OUTAGE = (
    r"timed out|\btime-?out\b(?! *[=:])|connection (refused|reset|closed|lost)|closed by"
    r"|broken pipe"
    r"|temporar(y failure|ily)|no route to host|stale (nfs )?file handle|input/output error"
    r"|try again (later|in a)"
)
"""This matches the usual messages of a temporary fault, whichever program prints them."""

_SIZE = "nodes tasks cpus gpus memory_mb"
_TOPICS: Sequence[tuple[str, str]] = (
    (f"time_limit_s {_SIZE}", r"PartitionConfig"),
    ("memory_mb", r"memory|mem(Per|\b)"),
    ("gpus", r"gres|gpu"),
    ("--constraint --prefer", r"feature|constraint"),
    ("--licenses", r"licen[sc]e"),
    ("--reservation -ar", r"reservation"),
    ("--array", r"array|task id"),
    ("--nodelist avoid_nodes", r"node name|host ?name"),
    ("--tmp", r"temporary disk"),
    ("nodes", r"node count|NodeLimit|NodePer"),
    ("tasks cpus", r"cpu|processors|parallel environment"),
)
_SUSPECTS: Mapping[int, str] = {
    Exit.INVALID_ACCOUNT: "account",
    Exit.INVALID_QUEUE: "queue",
    Exit.INVALID_QOS: "qos",
    Exit.INVALID_TIME_LIMIT: "time_limit_s --time-min --deadline",
    Exit.INVALID_RESOURCES: f"{_SIZE} --constraint --nodelist",
    Exit.INVALID_DEPENDENCY: "--dependency -hold_jid -w",
}
"""The settings and keys to blame for each refusal. `_TOPICS` narrows them by its message."""


class Choices(NamedTuple):
    """How to list the valid queues, accounts or QOS, for a refusal that names a wrong one."""

    noun: str
    command: str
    """This prints the valid names, with commas or white space between them."""
    complete: bool = True
    """False if it lists only those that this user may use."""


class TabularScheduler(Scheduler):
    """The base of the built-in schedulers, which describe their replies in tables."""

    _dialect: ClassVar[Dialect]
    _rules: ClassVar[Rules]
    _choices: ClassVar[Mapping[int, Choices]] = {}
    _cancel_is_done: ClassVar[str] = "(?!)"
    """A cancel that exits nonzero has still succeeded if every line of its reply matches this."""

    def header(self, request: Request, script: str = "") -> str:
        return self._dialect.header(request, script)

    def read_request(self, script: str) -> Request:
        return self._dialect.read(script)

    def read_directives(self, directives: Sequence[str]) -> Request:
        return self._dialect.read_directives(directives)

    def read_refusal(self, text: str) -> Exit | None:
        verdict = first_match(self._rules, text)
        if isinstance(verdict, type):
            raise verdict(summary(text))
        return verdict

    def blame(self, refusal: ExitCode, request: Request) -> ExitCode:
        options = self._dialect.merge(request)
        culprits = [option for option in options if _is_named(option, refusal.message)]
        if not culprits:
            suspects = self._suspects(refusal).split()
            culprits = [
                option
                for option in options
                if option.key in suspects or self._dialect.settings.get(option.key) in suspects
            ]
        if not culprits:
            return refusal
        return _with_suffix(refusal, f" (see {', '.join(map(self._dialect.line, culprits))})")

    def _suspects(self, refusal: ExitCode) -> str:
        """The settings, and the keys that have none, that a refusal may be about."""
        vague = refusal.status in (Exit.INVALID_RESOURCES, Exit.INVALID_OPTION)
        topic = first_match(_TOPICS, refusal.message) if vague else None
        return topic or _SUSPECTS.get(refusal.status, "")

    def choices_command(self, refusal: ExitCode, request: Request) -> str | None:
        choices = self._choices.get(refusal.status)
        return frame(choices.command) if choices else None

    def parse_choices_output(
        self, returncode: int, stdout: str, stderr: str, *, refusal: ExitCode, request: Request
    ) -> ExitCode:
        try:
            reply = unframe(returncode, stdout, stderr)[0].check()
        except SchedulerError:
            return refusal
        if not (names := sorted(set(re.findall(r"[^\s,]+", reply.stdout)))):
            return refusal
        noun, _, complete = self._choices[refusal.status]
        asked = getattr(request, _SUSPECTS[refusal.status]) or ""
        unknown = [name for name in re.findall(r"[^,]+", asked) if name.split("@")[0] not in names]
        if not unknown:
            return _with_suffix(refusal, f". To choose another {noun}: {', '.join(names)}")
        fault = "does not exist; there are" if complete else "is not one of yours, which are"
        told = f"the {noun} {unknown[0]!r} {fault}: {', '.join(names)}"
        return ExitCode(refusal.status, refusal.name, f"{told}. The reply was: {refusal.message}")

    def parse_cancel_output(self, returncode: int, stdout: str, stderr: str) -> None:
        (reply,) = unframe(returncode, stdout, stderr)
        lines = [line for line in reply.text.splitlines() if line.strip()]
        if not (lines and all(re.search(self._cancel_is_done, line) for line in lines)):
            reply.check()


def first_match(table: Sequence[tuple[T, str]], text: str) -> T | None:
    flags = re.IGNORECASE | re.MULTILINE
    return next((result for result, pattern in table if re.search(pattern, text, flags)), None)


def _is_named(option: Option, message: str) -> bool:
    """Whether the message has `--time`, or the `h_rt` of `-l h_rt`, or the value in quotes."""
    name = re.escape(option.key.split()[-1]) if option.key.strip() else "(?!)"
    named = re.search(rf"(?<![\w-]){name}(?![\w-])", message)
    return bool(named or (option.value and f'"{option.value}"' in message))


def _with_suffix(code: ExitCode, text: str) -> ExitCode:
    return ExitCode(code.status, code.name, code.message.rstrip(".") + text)
