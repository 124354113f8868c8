"""Fetching a job's outputs, once this side of the shared filesystem shows all of them.

The job measures its outputs as it ends. While the login node sees less, its view is still behind.
"""

import asyncio
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO

from runward._batch.shell import quoted, quoted_glob
from runward._batch.transport import Transport, execute
from runward._core.job_steps import Done
from runward._store import files
from runward._store.folder import Folder
from runward.schedulers import SchedulerError

_OF_ONE_FILE = re.compile(r"File removed before|Cannot stat|Permission denied|previous errors")
_UNREADABLE = re.compile(r"^(?:tar|find): '?\./(.*?)'?: (?:Cannot \w+: )?Permission denied", re.M)
_NOTHING, _MAX_REFRESHED = (0,), 200
_COUNT = """awk '/^-/ { files++; bytes += $5 } END { printf "%d %.0f", files, bytes }'"""


def _enter_command(folders: Sequence[str]) -> str:
    """From then on, `**` matches at any depth."""
    return "shopt -s globstar; " + " && ".join(f"cd -- {quoted(folder)}" for folder in folders)


def measure_command(folders: Sequence[str], patterns: Mapping[int, str]) -> str:
    """Print a line for each pattern: its index, and its matches, files and bytes."""
    measures = (
        f'set -- ./{quoted_glob(pattern)}; [ $# != 1 ] || [ -e "$1" ] || set --;'
        f' echo size {index} $# $([ $# = 0 ] || find -L "$@" -type f -exec ls -lnL {{}} +'
        f" 2>/dev/null | {_COUNT})"
        for index, pattern in patterns.items()
    )
    return "; ".join([f"{_enter_command(folders)} || exit 0", *measures])


def _read_sizes(text: str) -> dict[int, tuple[int, ...]]:
    """An array's tasks each measure, and the last counts."""
    rows = (map(int, row.split()) for row in re.findall(r"\bsize (\d+(?: \d+)+)$", text, re.M))
    return {index: tuple(size) for index, *size in rows}


class Outputs:
    """The files that one job's patterns match, in the folders that it entered from its own."""

    def __init__(
        self, transport: Transport, job_folder: str, folders: Sequence[str], patterns: Sequence[str]
    ) -> None:
        self._transport, self._job_folder = transport, job_folder
        self._folders, self._enter, self._patterns = folders, _enter_command(folders), patterns

    async def look(self, measured: str) -> Done:
        """Say which patterns match nothing, and which match less than the job has `measured`."""
        command = measure_command(self._folders, dict(enumerate(self._patterns)))
        here, there = _read_sizes(await self._run(command)), _read_sizes(measured)
        seen = {pattern: here.get(at, _NOTHING) for at, pattern in enumerate(self._patterns)}
        missing = tuple(pattern for pattern in seen if seen[pattern] == _NOTHING)
        behind = [self._patterns[at] for at in there if seen[self._patterns[at]] < there[at]]
        if doubted := " ".join(f"./{quoted_glob(pattern)}" for pattern in {*missing, *behind}):
            # As in `caches.revalidate`, a link that can't succeed has the name looked up afresh.
            links = f'for f in "${{@:1:{_MAX_REFRESHED}}}"; do link / "$f"; done 2>/dev/null'
            await self._run(f"{self._enter} && set -- {doubted} && {links}; true")
        short = tuple(pattern for pattern in behind if pattern not in missing)
        return Done(missing=missing, short=short, may_lag=bool(behind or not there))

    async def _run(self, command: str) -> str:
        return (await self._transport.run(command, self._job_folder, timeout_s=None)).check().stdout

    async def fetch(self, folder: Folder) -> Done:
        """Copy the outputs into the run's folder, and say which patterns matched nothing."""
        mark = os.urandom(16).hex()
        # A job whose directory is missing has failed for that reason, and has left nothing.
        lines = [f"{self._enter} || {{ echo {mark} all >&2; exit 0; }}", "set --"]
        for index, pattern in enumerate(self._patterns):
            lines.append(
                f"count=$#; for f in ./{quoted_glob(pattern)}; do"
                ' [ ! -e "$f" ] || set -- "$@" "$f";'
                f" done; [ $# -gt $count ] || echo {mark} {index} >&2"
            )
        # Unlike tar, find notices a link that leads back to a folder above it.
        pack = 'find -L "$@" -print0 | tar -chf - --no-recursion --null -T -'
        lines.append(f"export LC_ALL=C; printf {mark}; [ $# = 0 ] || {pack}")
        with tempfile.TemporaryFile(dir=folder.path, buffering=0) as archive:
            reply = await self._transport.run(
                "\n".join(lines), self._job_folder, stdout=archive, timeout_s=None
            )
            if f"{mark} all" in reply.stderr:
                return Done(missing=tuple(self._patterns))
            complaints = re.findall(r"^tar: .*", reply.stderr, re.MULTILINE)
            if not (complaints and all(map(_OF_ONE_FILE.search, complaints))):
                reply.check()
            archive.seek(0)
            start = archive.read(1 << 20).find(mark.encode())  # A login script may print first.
            if start < 0:
                raise SchedulerError("the outputs did not arrive")
            if archive.seek(start + len(mark)) < os.fstat(archive.fileno()).st_size:
                await _unpack(archive, folder)
        missing = re.findall(rf"^{mark} (\d+)$", reply.stderr, re.MULTILINE)
        unreadable = tuple(dict.fromkeys(_UNREADABLE.findall(reply.stderr)))
        return Done(missing=tuple(self._patterns[int(at)] for at in missing), short=unreadable)


async def _unpack(archive: IO[bytes], folder: Folder) -> None:
    """The outputs appear all at once, or not at all."""
    files.remove_tree(folder.staging)
    staging = files.make_folder(folder.staging / "outputs")
    (await execute(["tar", "-xof", "-", "-C", str(staging)], archive, None, None)).check()
    await asyncio.to_thread(files.seal_tree, staging)
    files.remove_tree(folder.outputs)
    staging.rename(folder.outputs)
    files.sync(folder.path)
