"""One task, inside the executor: a call of the function, or a run of the command."""

import fcntl
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from runward._failures.capture import capture
from runward._failures.classify import death
from runward._model.errors import RunwardError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.spec import Script, TrainSpec
from runward._model.tasks import TaskResult
from runward._os.oom import oom_kills
from runward._store.code.contents import edited_program
from runward._store.tasks.items import name_of
from runward._store.tasks.values import packed_value
from runward._values.placeholders import with_item
from runward._values.words import one_line
from runward._worker.exiting import exit_code_of, exit_quickly
from runward._worker.faults import in_own_files, quote_snapshot
from runward._worker.mapping.commands import run_piped
from runward._worker.mapping.generators import SharedGenerators
from runward._worker.rendezvous import reseed
from runward._worker.session import Session

MAX_VALUE_BYTES = 256 * 1024**2
"""Of a function's pickled value, and of a command's standard output."""
MAX_LOG_BYTES = 256 * 1024
"""Of all other output, the end is kept."""
_TAIL_LINES = 20
_SHARED_GENERATOR = (
    "drew from a random generator that was made outside the function. Each worker has a copy, so "
    "draws would repeat: make one inside, from the item, as in numpy.random.default_rng(item)"
)
_EDITED = (
    "was not run, since {} has changed while the map was under way. "
    "`runward resume` runs the remaining tasks with the script as it then is"
)

RunPython = Callable[[Script, Sequence[str]], None]


class Capture:
    """A file that stands in for a standard stream. The worker can read it if the executor dies."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as we do.
        self.fd = self._file.fileno()
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)

    @property
    def size(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_END)

    def take(self, limit: int = MAX_LOG_BYTES) -> bytes:
        if not (size := self.size):
            return b""
        data = os.pread(self.fd, limit, max(0, size - limit))
        os.ftruncate(self.fd, 0)
        return data if size <= limit else b"[%d bytes left out]\n%b" % (size - limit, data)


def fault_of(error: BaseException, session: Session) -> Fault:
    quote_snapshot(error)
    return in_own_files(capture(error), session)


def fault_of_exit(returncode: int, printed: bytes, *, out_of_memory: bool) -> Fault:
    """The last line that a process has printed tells one failure from another."""
    text, fatal, dump = printed.decode(errors="replace").partition("Fatal Python error")
    lines = text.strip().splitlines()[-_TAIL_LINES:]
    fault = death(returncode, "\n".join(lines), fatal + dump, out_of_memory=out_of_memory)
    if fault.exit is Exit.NONZERO_EXIT and lines:
        return replace(fault, message=f"{fault.message}: {one_line(lines[-1])}")
    return fault


class Caller:
    """Calls the function. Each task starts in the same folder, whatever the last one did."""

    def __init__(self, function: Callable[[Any], Any], output: Capture, session: Session) -> None:
        self._function, self._output, self._session = function, output, session
        self._generators, self._folder = SharedGenerators(function), os.getcwd()

    def __call__(self, item: Any) -> TaskResult:
        value, fault, pid = b"", None, os.getpid()
        try:
            os.chdir(self._folder)
            returned = self._function(item)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            fault = fault_of(error, self._session)
        else:
            value, fault = _packed(returned)
        if self._generators.were_drawn_from() and not fault:
            value, fault = b"", _misuse(_SHARED_GENERATOR)
        sys.stdout.flush()
        sys.stderr.flush()
        printed = self._output.take()
        return TaskResult(value, printed, b"", name_of(item) if printed or fault else "", fault)


def _packed(value: object) -> tuple[bytes, Fault | None]:
    try:
        data = packed_value(value)
    except Exception as error:
        return b"", _misuse(f"returned a {type(value).__name__}, which can't be pickled: {error}")
    return (data, None) if len(data) <= MAX_VALUE_BYTES else (b"", _too_large("returned"))


def run(
    spec: TrainSpec, item: Any, output: Capture, errors: Capture, python: RunPython
) -> TaskResult:
    script = spec.task
    assert isinstance(script, Script)
    if name := edited_program(spec):
        return TaskResult(item=name_of(item), fault=_misuse(_EDITED.format(name)))
    argv, kills = with_item(script.argv, item), oom_kills()

    def start(out: int, err: int) -> int:
        if script.form == "program":
            streams = [(os.POSIX_SPAWN_DUP2, out, 1), (os.POSIX_SPAWN_DUP2, err, 2)]
            ignored = (signal.SIGPIPE, signal.SIGXFSZ)  # By Python, and not by a shell.
            return os.posix_spawnp(
                argv[0], argv, os.environ, file_actions=streams, setsigdef=ignored
            )
        return os.fork() or _run_script(script, argv, python, (out, err))

    try:
        returncode = run_piped(start, (output.fd, errors.fd))
    except (OSError, ValueError, RunwardError) as error:
        return TaskResult(item=name_of(item), fault=_misuse(f"could not be run: {error}"))
    fault = _too_large("printed") if output.size > MAX_VALUE_BYTES else None
    out, err = output.take(MAX_LOG_BYTES if fault else MAX_VALUE_BYTES), errors.take()
    if returncode:
        is_oom = returncode < 0 and oom_kills() > kills
        fault = fault_of_exit(returncode, err or out[-MAX_LOG_BYTES:], out_of_memory=is_oom)
    return TaskResult(b"", out, err, name_of(item), fault)


def _run_script(
    script: Script, argv: Sequence[str], python: RunPython, streams: tuple[int, int]
) -> NoReturn:
    """A Python script is forked, with its libraries already loaded."""
    code = 0
    try:
        for number, fd in enumerate(streams, 1):
            os.dup2(fd, number)
        reseed()
        python(script, argv)
    except SystemExit as exit_:
        code = exit_code_of(exit_)
    except BaseException as error:
        quote_snapshot(error)
        print(capture(error).traceback or traceback.format_exc(), file=sys.stderr)
        code = 1
    exit_quickly(code)


def _too_large(verb: str) -> Fault:
    return _misuse(f"{verb} more than 256 MiB. Have it write a file, and give that file's path")


def _misuse(message: str) -> Fault:
    return Fault(Kind.USER, Exit.EXCEPTION, message.encode(errors="backslashreplace").decode())
