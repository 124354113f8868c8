"""Replies, and making sure that we have the whole of one.

An empty list of jobs looks just like a connection cut short, and a login script may print
anything. So a query marks where each of its commands starts and ends, and with which status.
"""

import re

from runward._model.data import Data
from runward._model.errors import RunwardError

_MARK = "--runward--"
_FRAME = re.compile(rf"{_MARK}begin\n(.*?){_MARK}end (\d+)$", re.DOTALL | re.MULTILINE)


class SchedulerError(RunwardError):
    """No answer, or none that we understand. It may pass, and a job may have been accepted."""


class QueueFull(SchedulerError):
    """The job was not accepted, but will be when others have left the queue."""


class Reply(Data, frozen=True):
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

    def says_only(self, pattern: str) -> bool:
        """Whether there is a line at all, and every line has the pattern."""
        lines = [line for line in self.text.splitlines() if line.strip()]
        return bool(lines) and all(re.search(pattern, line) for line in lines)

    def error(self) -> SchedulerError:
        words = gist(self.stderr) or gist(self.stdout)
        return SchedulerError(words or f"no reply, and exit status {self.returncode}")

    def check(self) -> "Reply":
        if self.returncode:
            raise self.error()
        return self


def announce(command: str) -> str:
    """Mark where a command's own output starts."""
    return f"echo {_MARK}begin; echo {_MARK}begin >&2; {command}"


def since_announced(text: str) -> str:
    """Without what a login script printed. Text with no mark stays whole."""
    return text.rpartition(f"{_MARK}begin\n")[2]


def frame(*commands: str) -> str:
    """Run every command, whether or not the others fail, so that `unframe` can tell them apart."""
    end = f"status=$?; echo {_MARK}end $status; echo {_MARK}end $status >&2"
    # The space matters: to bash, "((" begins arithmetic.
    return "; ".join(announce(f"( {command}) </dev/null; {end}") for command in commands)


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
    """All that was printed, inside the frames or not."""
    return Reply(returncode, *(re.sub(rf"{_MARK}.*", "", text) for text in (stdout, stderr)))


def unexpected(line: str) -> SchedulerError:
    return SchedulerError(f"a reply that runward doesn't understand: {gist(line)}")


_PREAMBLE = re.compile(
    r"^(?:(?:sbatch|qsub|error|fatal|Batch job submission failed|Unable to run job): ?)+"
)
_NOISE = re.compile(r'[\W_]*|Exiting\.|Try "sbatch --help".*')


def gist(text: str, limit: int = 1000) -> str:
    """The scheduler's own words on one line. If they run long, the end: banners come first."""
    lines = (_PREAMBLE.sub("", line.strip()) for line in text.splitlines())
    words = "; ".join(dict.fromkeys(line for line in lines if not _NOISE.fullmatch(line)))
    return words if len(words) <= limit else f"... {words[-limit:]}"
