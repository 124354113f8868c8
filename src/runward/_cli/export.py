"""`runward export`."""

import errno
import json
import os
import select
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from runward._cli import completion
from runward._model.errors import RunwardError, UsageError
from runward._present.catalog import Catalog
from runward._present.export.lines import Line, metric_lines, state_lines
from runward._present.export.watcher import Watcher
from runward._store.folder import Folder, all_runs, storage
from runward._store.snapshot import Snapshot
from runward.runs._reading import locate, read, watch

MIN_PAUSE_S = 0.25


@click.command()
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=completion.runs)
@click.option("-f", "--follow", is_flag=True, help="Print each line again whenever it changes.")
@click.option("--metrics", is_flag=True, help="Print the reports and validations instead.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "csv"]),
    default="jsonl",
    help="CSV is for --metrics.",
)
def export(names: tuple[str, ...], follow: bool, metrics: bool, form: str) -> None:
    """Print runs, attempts and workers as JSON Lines. By default, all that are in storage.

    A sweep comes with its trials. With --follow, it goes on until no RUN has a controller or,
    if none is named, until it is interrupted.
    """
    if form == "csv" and not metrics:
        raise UsageError("only metrics can be written as CSV: add --metrics")
    if follow and metrics:
        raise UsageError("--follow is for state, not --metrics. A run's line has its last report")
    folders = [locate(name, is_whole=metrics) for name in names]
    if not follow:
        _dump(folders, metrics=metrics, as_csv=form == "csv")
    elif folders:
        _follow(folders)
    else:
        _follow_all(storage())


def _dump(folders: Sequence[Folder], *, metrics: bool, as_csv: bool) -> None:
    roots = [read(folder) for folder in folders] or _read_all(storage())
    runs = (run for root in roots for run in root.with_trials())
    if as_csv:
        from runward._present.export.spreadsheet import write_csv

        write_csv((line for run in runs for line in metric_lines(run, float)), sys.stdout)
    elif metrics:
        _print(line for run in runs for line in metric_lines(run, str))
    else:
        _print(line for run in runs for line in state_lines(run))


def _print(lines: Iterable[Line]) -> None:
    sys.stdout.writelines(f"{json.dumps(line)}\n" for line in lines)
    sys.stdout.flush()


def _read_all(home: Path) -> Iterator[Snapshot]:
    catalog = Catalog(home)
    for run in catalog.listings():
        with _passing_over(run.name):
            yield catalog.snapshot(run.name)


def _follow(folders: Sequence[Folder]) -> None:
    watchers = [Watcher(folder) for folder in folders]
    mirrors = [watch(folder) for folder in folders if folder.mirror]
    for _ in _rounds():
        for mirror in mirrors:
            next(mirror)
        _print(line for watcher in watchers for line in watcher.look())
        if not any(watcher.goes_on for watcher in watchers):
            return


def _follow_all(home: Path) -> None:
    watchers = {run.name: Watcher(Folder(home / run.name)) for run in Catalog(home).listings()}
    for _ in _rounds():
        names = set(all_runs(home))
        watchers = {name: watcher for name, watcher in watchers.items() if name in names}
        for name in sorted(names - watchers.keys()):
            watchers[name] = Watcher(Folder(home / name), from_birth=True)
        _print(line for watcher in watchers.values() for line in _look(watcher))


def _look(watcher: Watcher) -> Iterator[Line]:
    with _passing_over(watcher.folder.name):
        yield from watcher.look()


def _rounds() -> Iterator[None]:
    """At most a quarter of the time goes on looking, to spare a shared machine."""
    while True:
        started = time.monotonic()
        yield
        time.sleep(max(MIN_PAUSE_S, 3 * (time.monotonic() - started)))
        _check_for_reader()


def _check_for_reader() -> None:
    """Or after `| head`, this would go on until the next change, which may be days away."""
    if stat.S_ISFIFO(os.fstat(out := sys.stdout.fileno()).st_mode):
        poll = select.poll()
        poll.register(out, select.POLLERR | select.POLLHUP)
        if poll.poll(0):
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


@contextmanager
def _passing_over(name: str) -> Iterator[None]:
    """One damaged run doesn't keep the others from being exported."""
    try:
        yield
    except (RunwardError, OSError) as error:
        click.echo(f"runward: warning: {name} is left out: {error}", err=True)
