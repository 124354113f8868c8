"""Running shell commands where the scheduler is. This module has the local way."""

import asyncio
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from runward._os.processes import send_signal
from runward.schedulers import SchedulerError

TIMEOUT_S = 180.0
"""More than the two minutes for which sbatch waits when Slurm's job table is full."""

MAX_READ_BYTES = 4 * 1024 * 1024


class LockedOutError(SchedulerError):
    """Only a person can mend this, and more tries may get the account locked."""


class Reply(NamedTuple):
    returncode: int
    stdout: str
    stderr: str

    def check(self) -> "Reply":
        if self.returncode:
            words = " ".join(self.stderr.split())[-400:]
            raise SchedulerError(words or f"a command exited with status {self.returncode}")
        return self


class Transport:
    is_remote = False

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
        return await self._run(command, stdin, stdout, timeout_s)

    async def read(self, folder: str, files: Sequence[tuple[str, int]]) -> list[bytes]:
        """Up to `MAX_READ_BYTES` of each file, from its offset. A missing file is empty."""
        return [_read(Path(folder, name), offset) for name, offset in files]

    async def _run(
        self,
        command: str,
        stdin: IO[bytes] | None,
        stdout: IO[bytes] | None,
        timeout_s: float | None,
    ) -> Reply:
        # dash would drop the exported functions, such as `module`, that jobs inherit.
        return await execute(
            [shutil.which("bash") or "sh", "-c", command], stdin, stdout, timeout_s
        )


def _read(path: Path, offset: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(MAX_READ_BYTES)
    return b""


async def execute(
    argv: list[str], stdin: IO[bytes] | None, stdout: IO[bytes] | None, timeout_s: float | None
) -> Reply:
    """Output goes to files, since a process that stays behind would hold a pipe open."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=stdin or asyncio.subprocess.DEVNULL,
            stdout=stdout or out,
            stderr=err,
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
    """This user's, on this host. It is under /tmp because a socket's path must be short."""
    path = Path(f"/tmp/runward-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise LockedOutError(f"{path} must be a folder that only you can open: have it removed")
    return path
