"""A command's reply, and the markers that show whether all of it arrived.

An empty list of jobs looks just like a connection cut short, and a login script may print
anything. So a query marks where each of its commands starts and ends, and with which status.
"""

import re
from typing import NamedTuple

from runward._model.errors import RunwardError

_MAX_SUMMARY = 1000
_MARK = "--runward--"
_FRAME = re.compile(rf"{_MARK}begin\n(.*?){_MARK}end (\d+)$", re.DOTALL | re.MULTILINE)


class SchedulerError(RunwardError):
    """The scheduler gave no usable answer. That may pass, and a job may have been accepted."""


class QueueFull(SchedulerError):
    """The job was not accepted, but will be when others have left the queue."""


class Reply(NamedTuple):
    """A command's exit status and output, in the order that the `parse_` methods take them."""

    returncode: int
    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        return f"{self.stdout}\n{self.stderr}"

    @property
    def lines(self) -> list[str]:
        """The lines of stdout that aren't blank."""
        return [line.strip() for line in self.stdout.splitlines() if line.strip()]

    def says(self, pattern: str | re.Pattern[str]) -> bool:
        if isinstance(pattern, str):
            pattern = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
        return bool(pattern.search(self.text))

    def error(self) -> SchedulerError:
        words = summary(self.stderr) or summary(self.stdout)
        return SchedulerError(words or f"no reply, and exit status {self.returncode}")

    def check(self) -> "Reply":
        if self.returncode:
            raise self.error()
        return self


def mark_start(command: str) -> str:
    """Mark where a command's own output starts."""
    return f"echo {_MARK}begin; echo {_MARK}begin >&2; {command}"


def after_start(text: str) -> str:
    """Drop what a login script printed before the mark. Text with no mark stays whole."""
    return text.rpartition(f"{_MARK}begin\n")[2]


def frame(*commands: str) -> str:
    """Run every command, whether or not the others fail, so that `unframe` can tell them apart."""
    end = f"status=$?; echo {_MARK}end $status; echo {_MARK}end $status >&2"
    # The space matters: to bash, "((" begins arithmetic.
    return "; ".join(mark_start(f"( {command}) </dev/null; {end}") for command in commands)


def unframe(returncode: int, stdout: str, stderr: str, count: int = 1) -> list[Reply]:
    """The reply to each of `count` framed commands. Raises unless all of them arrived whole."""
    outputs, errors = _FRAME.findall(stdout), _FRAME.findall(stderr)
    if not len(outputs) == len(errors) == count:
        raise unframed(returncode, stdout, stderr).error()
    return [
        Reply(int(status), output, error)
        for (output, status), (error, _) in zip(outputs, errors, strict=True)
    ]


def unframed(returncode: int, stdout: str, stderr: str) -> Reply:
    """Return all that was printed as one reply, without the markers."""
    return Reply(returncode, *(re.sub(rf"{_MARK}.*", "", text) for text in (stdout, stderr)))


def unexpected(line: str) -> SchedulerError:
    return SchedulerError(f"a reply that runward doesn't understand: {summary(line)}")


_PREAMBLE = re.compile(
    r"^(?:(?:sbatch|qsub|error|fatal|Batch job submission failed|Unable to run job): ?)+"
)
_NOISE = re.compile(r'[\W_]*|Exiting\.|Try "sbatch --help".*')


def summary(text: str) -> str:
    """Put the scheduler's words on one line. Long text loses its start, where banners are."""
    lines = (_PREAMBLE.sub("", line.strip()) for line in text.splitlines())
    words = "; ".join(dict.fromkeys(line for line in lines if not _NOISE.fullmatch(line)))
    return words if len(words) <= _MAX_SUMMARY else f"... {words[-_MAX_SUMMARY:]}"
