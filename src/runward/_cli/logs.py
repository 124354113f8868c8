"""The `runward logs` command."""

import math
from collections.abc import Iterator
from pathlib import Path

import click

from runward._cli.common import run_argument
from runward._cli.task_logs import print_tasks
from runward._model.errors import UsageError
from runward._model.spec import JobSpec, MapSpec, SweepSpec, TrialSpec
from runward._os.terminal import Terminal
from runward._store.folder import Folder
from runward._store.follower import FileFollower
from runward._store.logs import logs_of, source_of
from runward._store.snapshot import Snapshot
from runward.runs._reading import watch

MAX_LINE_BYTES = 1 << 20
"""A trial's line that grows longer without ending is broken, so that memory stays bounded."""


@click.command()
@run_argument
@click.option("--rank", type=click.IntRange(0), help="Only this rank's output, as it was written.")
@click.option("--task", metavar="ITEM", help="Only the output of a map's task, as it was written.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(folder: Folder, rank: int | None, task: str | None, follow: bool) -> None:
    """Print the output of a run's workers and validations, a sweep's trials or a map's tasks."""
    printers: dict[Path, _LogPrinter] = {}
    for snapshot in watch(folder, math.inf if follow else 0, is_whole=True):
        if task is not None or isinstance(snapshot.run.spec, MapSpec):
            if rank is not None:
                raise UsageError("a map has no ranks: choose a task with --task ITEM")
            print_tasks(folder, task, follow=follow)
            return
        for path, label in _sources(snapshot, rank):
            if path not in printers:
                printers[path] = _LogPrinter(path, label, as_written=rank is not None)
            printers[path].print_new()
        if not snapshot.goes_on:
            break
    for printer in printers.values():
        printer.print_rest()


def _sources(snapshot: Snapshot, rank: int | None) -> Iterator[tuple[Path, str]]:
    """Yield each log to print, with the label for its lines."""
    spec = snapshot.run.spec
    if isinstance(spec, JobSpec):
        yield from ((log, "") for log in logs_of(snapshot.folder))
        return
    if isinstance(spec, SweepSpec):
        folders = [(snapshot.folder.of(name), name) for name in snapshot.trials]
    else:
        folders = [(snapshot.folder, "")]
        workers = (spec if isinstance(spec, TrialSpec) else snapshot.training).resources.workers
        if rank is not None and rank >= workers and not snapshot.folder.rank_log(rank).exists():
            raise UsageError(
                f"{snapshot.folder.name} has no rank {rank}: its last is {workers - 1}"
            )
    for folder, trial in folders:
        if rank is not None:
            yield folder.rank_log(rank), trial
            continue
        for log in logs_of(folder):
            yield log, "" if snapshot.kind == "worker" else f"{trial} {source_of(log)}".strip()


class _LogPrinter:
    """Prints what is appended to one log: its bytes, or its lines as a terminal showed them."""

    def __init__(self, path: Path, label: str, *, as_written: bool) -> None:
        self._file, self._terminal = FileFollower(path), Terminal()
        self._prefix, self._as_written = f"[{label}] " if label else "", as_written
        self._unended = b""

    def print_new(self) -> None:
        for chunk in self._file.read_chunks():
            if not self._as_written:
                self._print(self._terminal.feed(chunk))
            elif self._prefix:
                self._print_whole_lines(chunk)
            else:
                click.echo(chunk, nl=False)

    def print_rest(self) -> None:
        """Print a last line that has no end."""
        if not self._as_written:
            self._print(self._terminal.finish())
        elif self._unended:
            self._print_whole_lines(b"\n")

    def _print_whole_lines(self, chunk: bytes) -> None:
        """Trials print side by side, so a line waits for its end."""
        *lines, self._unended = (self._unended + chunk).split(b"\n")
        if len(self._unended) > MAX_LINE_BYTES:
            lines, self._unended = [*lines, self._unended], b""
        prefix = self._prefix.encode()
        click.echo(b"".join(prefix + line + b"\n" for line in lines), nl=False)

    def _print(self, lines: list[str]) -> None:
        click.echo("".join(f"{self._prefix}{line}\n" for line in lines), nl=False)
