"""Running shell commands on the scheduler's host, when that is this one."""

import asyncio
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from runward._os.processes import send_signal
from runward._os.threads import run_to_end
from runward._store import caches
from runward.schedulers._replies import Reply, SchedulerError

TIMEOUT_S = 180.0
"""This is more than the two minutes for which sbatch waits when Slurm's job table is full."""

MAX_READ_BYTES = 4 * 1024 * 1024


class LockedOutError(SchedulerError):
    """Logging in has failed in a way that needs a person. More tries may lock the account."""


class Transport:
    """Runs commands and reads files on this host. `Ssh` does the same on another."""

    is_remote = False
    _environment: Mapping[str, str] | None = None

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment

    def log_in(self) -> None:
        """Ask a person for whatever the connection needs, if one is there."""

    async def run(
        self,
        command: str,
        folder: str | None = None,
        *,
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
        timeout_s: float | None = TIMEOUT_S,
    ) -> Reply:
        """Run a POSIX shell command."""
        if folder is not None:
            command = f"cd -- {shlex.quote(folder)} || exit 1\n{command}"
        argv = self.argv(command)
        return self.interpret(await execute(argv, stdin, stdout, timeout_s, self._environment))

    async def read(self, folder: str, files: Sequence[tuple[str, int]]) -> list[bytes]:
        """Read up to `MAX_READ_BYTES` of each file, from its offset. A missing file is empty."""
        return [_read(Path(folder, name), offset) for name, offset in files]

    def argv(self, command: str) -> list[str]:
        # dash would drop the exported functions, such as `module`, that jobs inherit.
        return [shutil.which("bash") or "sh", "-c", command]

    def interpret(self, reply: Reply) -> Reply:
        """Return the command's own reply, or raise if the connection failed."""
        return reply


def run_now(
    command: str, environment: Mapping[str, str] | None = None, timeout_s: float = TIMEOUT_S
) -> Reply:
    """Run a command on this host and wait for it, whether or not this thread has an event loop."""
    return run_to_end(Transport(environment).run(command, timeout_s=timeout_s))


def _read(path: Path, offset: int) -> bytes:
    caches.revalidate(path)
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(MAX_READ_BYTES)
    return b""


async def execute(
    argv: list[str],
    stdin: IO[bytes] | None,
    stdout: IO[bytes] | None,
    timeout_s: float | None,
    environment: Mapping[str, str] | None = None,
) -> Reply:
    """Run a program. Output goes to files, since a leftover process would hold a pipe open."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=stdin or asyncio.subprocess.DEVNULL,
            stdout=stdout or out,
            stderr=err,
            env=environment,
            start_new_session=True,  # A Ctrl-C must not cut a submission short.
        )
        try:
            returncode = await asyncio.wait_for(process.wait(), timeout_s)
        except TimeoutError:
            raise SchedulerError(f"there was no answer within {timeout_s:g} s") from None
        finally:
            if process.returncode is None:
                send_signal([-process.pid], signal.SIGKILL)
                await process.wait()
        return Reply(returncode, _text(out), _text(err))


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def private_folder() -> Path:
    """Return this user's folder on this host. It is in /tmp, as a socket's path must be short."""
    path = Path(f"/tmp/runward-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise LockedOutError(f"{path} must be a folder that only you can open: have it removed")
    return path
