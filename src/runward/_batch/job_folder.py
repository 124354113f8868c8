"""A job's folder on the cluster: putting files in, and getting logs and outputs out."""

import asyncio
import io
import os
import re
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import IO, NamedTuple

from msgspec.structs import replace

from runward._agent.output import Output
from runward._batch import wrapper
from runward._batch.outcome import read_array, read_outcome, read_starts
from runward._batch.transport import MAX_READ_BYTES, Transport
from runward._core.job_steps import Done, Refused
from runward._core.keys import holds_key
from runward._model.exit_codes import Exit
from runward._model.jobs import ArrayTasks, ScriptOutcome, Submission
from runward._model.spec import JobSpec
from runward._protocol.controller import Lines
from runward._store import files
from runward._store.folder import Folder

STREAMS = ("out", "err", "log")
"""The job's output, its errors if it keeps them apart, and the scheduler's own messages."""

_NOBODY = "nobody"
"""The owner that `block_claim` writes into an attempt's claim."""
_WHOLE_CLAIM = re.compile(rb"[^\0]+\n")
_NOT_WRITABLE = re.compile(r"Permission denied|Read-only file system|Not a directory")


class JobProgress(NamedTuple):
    """What the wrapper has written: which job claimed the attempt, and how the script ended."""

    claimed_by: str | None = None
    outcome: ScriptOutcome | None = None


class JobFolder:
    """The folder on the cluster that holds a job's scripts, logs, inputs and outputs."""

    def __init__(
        self, folder: Folder, spec: JobSpec, transport: Transport, show: Callable[[Lines], None]
    ) -> None:
        self._folder, self._spec, self._transport = folder, spec, transport
        self.path = spec.folder or str(folder.job)
        self._consoles: dict[Path, Output] = defaultdict(lambda: Output(None, "", show))
        self._starts: dict[str, int] = {}
        self.array: ArrayTasks | None = None
        """As of the last `fetch_progress`."""

    async def upload(self, job: Submission, script: str, with_inputs: bool) -> Done | Refused:
        with tempfile.TemporaryFile(dir=self._folder.path) as archive:
            try:
                await asyncio.to_thread(self._pack, archive, job, script, with_inputs)
            except (FileNotFoundError, PermissionError) as error:
                return Refused(Exit.LAUNCH_FAILED.because(f"an input can't be read: {error}"))
            archive.seek(0)
            path = quote(self.path)
            close = "{ chmod go-rwx . || :; } && " * holds_key(self._spec)  # The script has it.
            command = f"umask go-w; mkdir -p -- {path} && cd -- {path} && {close}tar -xmof -"
            reply = await self._transport.run(command, stdin=archive, timeout_s=None)
        if reply.returncode and _NOT_WRITABLE.search(reply.stderr):
            words = reply.stderr.strip().splitlines()[0]
            return Refused(Exit.NOT_PERMITTED.because(f"the job's folder can't be made: {words}"))
        reply.check()
        if self._spec.folder is None:  # The journal is about to say that the job may be queued.
            await asyncio.to_thread(self._flush, job)
        return Done()

    async def fetch_progress(self, job: Submission) -> JobProgress:
        """Copy new output to the run's logs, and return what the wrapper has written.

        The outcome is read first, so no output can be missed. The start offsets are read last, so
        that what an earlier job left in a file is never taken for this one's.
        """
        stem, logs = wrapper.stem(job), [self._folder.job_log(job.attempt, s) for s in STREAMS]
        while True:
            offsets = {"outcome": 0, "claim": 0}
            for stream, log in zip(STREAMS, logs, strict=True):
                offsets[stream] = self._starts.get(stream, 0) + _size(log)
            wanted = [(f"{stem}.{suffix}", at) for suffix, at in (offsets | {"starts": 0}).items()]
            outcome, claim, *chunks, starts = await self._transport.read(self.path, wanted)
            assumed, self._starts = self._starts, read_starts(starts)
            if self._starts != assumed:
                continue
            for stream, log, chunk in zip(STREAMS, logs, chunks, strict=True):
                if chunk:
                    files.append(log, chunk)
                    self._consoles[log].take(stream != "out", chunk)
            if max(map(len, chunks)) < MAX_READ_BYTES:
                break
            await asyncio.sleep(0)
        # Part of an id could be another job's, so a torn claim counts as none.
        owner = claim.decode(errors="replace").strip() if _WHOLE_CLAIM.fullmatch(claim) else ""
        self.array = read_array(outcome)
        return JobProgress(None if owner in ("", _NOBODY) else owner, read_outcome(outcome))

    def tail(self, job: Submission, size: int) -> str:
        """Return the last `size` bytes of each of the attempt's logs."""
        ends = []
        for log in (self._folder.job_log(job.attempt, stream) for stream in STREAMS):
            with suppress(FileNotFoundError), log.open("rb") as file:
                file.seek(max(0, _size(log) - size))
                ends.append(file.read().decode(errors="replace").rstrip())
        return "\n".join(ends)

    async def block_claim(self, job: Submission) -> None:
        """Claim the attempt, so that a job which we never learned of can't run it later."""
        claim = quote(f"{wrapper.stem(job)}.claim")
        taken = f"[ -e {claim} ]"
        command = f"umask go-w; {taken} || (set -C; echo {_NOBODY} >{claim}) || {taken}"
        enter = f"[ -d {quote(self.path)} ] || exit 0; cd -- {quote(self.path)}"
        (await self._transport.run(f"{enter} && {command}")).check()

    async def recount_tasks(self, job: Submission, outcome: ScriptOutcome) -> ScriptOutcome:
        """Go by the tasks' own files, since a line of the outcome file may have been lost."""
        stem = wrapper.stem(job)
        command = f"echo begun $(ls {stem}.tasks | wc -l); grep -a -m 1 ' of ' {stem}.outcome"
        said = (await self._transport.run(command, self.path)).check().stdout
        if not (counts := re.search(r"begun +(\d+)\n.* of (\d+)", said)):
            return outcome
        return replace(outcome, unstarted=max(0, int(counts[2]) - int(counts[1])))

    async def measured_outputs(self, job: Submission) -> str:
        """Return what the job wrote of its outputs' sizes as it ended."""
        [data] = await self._transport.read(self.path, [(f"{wrapper.stem(job)}.outcome", 0)])
        return data.decode(errors="replace")

    def close(self) -> None:
        for console in self._consoles.values():
            console.close()

    def _flush(self, job: Submission) -> None:
        scripts = [f"{wrapper.stem(job)}.sh", *[wrapper.SCRIPT] * (self._spec.script is not None)]
        for path in (*(Path(self.path, name) for name in (*scripts, ".")), self._folder.path):
            files.sync(path)

    def _pack(self, archive: IO[bytes], job: Submission, script: str, with_inputs: bool) -> None:
        stem = wrapper.stem(job)
        contents = {f"{stem}.{suffix}": b"" for suffix in ("outcome", "starts", "out", "log")}
        contents[f"{stem}.sh"] = os.fsencode(script)
        if self._spec.script is not None:
            contents[wrapper.SCRIPT] = self._spec.script
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            for name, data in contents.items():
                info = tarfile.TarInfo(name)
                info.size, info.mode = len(data), 0o755 if data else 0o644
                tar.addfile(info, io.BytesIO(data))
            if self._spec.cwd is None:
                info = tarfile.TarInfo(wrapper.WORK)
                info.type, info.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(info)
            for name, source in self._spec.inputs.items() if with_inputs else ():
                tar.add(source, f"{wrapper.WORK}/{name}", filter=_owner_writes_only)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _owner_writes_only(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.mode &= ~0o022
    return info
