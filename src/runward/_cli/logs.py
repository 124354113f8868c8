"""`runward logs`."""

import codecs
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from runward._cli.common import run_argument
from runward._model.errors import UsageError
from runward._model.spec import JobSpec, SweepSpec, TrialSpec
from runward._store.folder import Folder
from runward._store.logs import logs_of, source_of
from runward._store.snapshot import Snapshot
from runward.runs._steering import watch


@click.command()
@run_argument
@click.option("--rank", type=click.IntRange(0), help="Only this rank's output, as it was written.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(folder: Folder, rank: int | None, follow: bool) -> None:
    """Print the output of a run's workers and validations, or of a sweep's trials."""
    tails: dict[Path, _Tail] = {}
    for snapshot in watch(folder, math.inf if follow else 0):
        for path, label in _sources(snapshot, rank):
            tails.setdefault(path, _Tail(path, label)).print_new()
        if not snapshot.attended:
            break
    for tail in tails.values():
        tail.print_rest()


def _sources(snapshot: Snapshot, rank: int | None) -> Iterator[tuple[Path, str]]:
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
            yield log, f"{trial} {source_of(log)}".strip()


class _Tail:
    def __init__(self, path: Path, label: str) -> None:
        self._path, self._prefix = path, f"[{label}] " if label else ""
        self._offset, self._partial = 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_new(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(1 << 20):
                self._offset += len(data)
                *lines, self._partial = (self._partial + self._decoder.decode(data)).split("\n")
                click.echo("".join(f"{self._prefix}{line}\n" for line in lines), nl=False)

    def print_rest(self) -> None:
        if self._partial:
            click.echo(self._prefix + self._partial)
