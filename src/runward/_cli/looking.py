"""The commands that only read."""

import json
import time

import click
from msgspec.structs import replace

from runward._cli import completion
from runward._cli.common import age_s, exit_as, run_argument, status_line, tag_filter
from runward._cli.logs import logs
from runward._cli.why import why
from runward._model.errors import UsageError
from runward._model.states import STATUSES
from runward._present.catalog import UNREADABLE, Catalog, Listing
from runward._present.export.document import export
from runward._present.ledger import ledger_lines
from runward._present.views import view_of
from runward._store.folder import Folder, storage
from runward._values.metrics import brief_value
from runward._values.words import columns, duration, one_line
from runward.runs import Run
from runward.runs._reading import locate, read

_STATUSES = [*STATUSES, UNREADABLE]


@click.command()
@click.argument("path", required=False, type=click.Path(exists=True, file_okay=False))
@click.option(
    "--on",
    metavar="CLUSTER",
    shell_complete=completion.clusters,
    help="List the runs on this cluster's host.",
)
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(_STATUSES, case_sensitive=False),
    metavar="STATUS",
    help="Such as RUNNING or ERRORED. May be repeated.",
)
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(["train", "sweep", "map", "job"]),
    help="May be repeated.",
)
@tag_filter
@click.option(
    "--show",
    "shown",
    multiple=True,
    metavar="NAME",
    help="Add a column with this metric's last value, or this setting. May be repeated.",
)
@click.option("--newer-than", metavar="AGE", callback=age_s, help="Such as 90m, 12h or 7d.")
@click.option(
    "--older-than", metavar="AGE", callback=age_s, help="Age counts from a run's creation."
)
def ls(
    path: str | None,
    on: str | None,
    statuses: tuple[str, ...],
    kinds: tuple[str, ...],
    tags: tuple[str, ...],
    shown: tuple[str, ...],
    newer_than: int | None,
    older_than: int | None,
) -> None:
    """List the runs in storage, or in PATH. The newest come last."""
    if on and path:
        raise UsageError("give a PATH or --on, not both")
    where = f"on {on}" if on else f"in {storage(path)}"
    runs, now = _listings_on(on) if on else Catalog(storage(path)).listings(), time.time()
    chosen = [
        run
        for run in runs
        if (not statuses or run.status in statuses)
        and (not kinds or run.kind in kinds)
        and {*tags} <= {*run.tags}
        and (not newer_than or now - run.created_at < newer_than)
        and (not older_than or (run.is_readable and now - run.created_at > older_than))
    ]
    has_tags = any(run.tags for run in chosen)
    table = [["NAME", "KIND", "STATUS", "AGE", *["TAGS"] * has_tags, *shown, "DETAIL"]]
    for run in chosen:
        *first, detail = _row(run, now)
        own = [",".join(run.tags)] * has_tags + _values(run, shown, path)
        table.append([*first, *own, detail])
    nothing = f"There are no {'such ' if runs else ''}runs {where}."
    click.echo("\n".join(columns(table)) if chosen else nothing)


def _listings_on(cluster: str) -> list[Listing]:
    from runward._protocol.remote import ListRuns
    from runward._remote.connection import connection_to
    from runward._remote.sites import find_site

    runs = connection_to(find_site(cluster)).call(ListRuns(), list[Listing])
    return [replace(run, name=f"{cluster}:{run.name}") for run in runs]


def _values(run: Listing, names: tuple[str, ...], storage_path: str | None) -> list[str]:
    if not (names and run.is_readable):
        return [""] * len(names)
    from runward._present.comparison import setting
    from runward._present.summary import Summary

    summary = Summary(read(locate(run.name, storage_path)))
    return [
        brief_value(summary.metrics[name].last)
        if name not in summary.settings and name in summary.metrics
        else setting(summary, name)
        for name in names
    ]


def _row(run: Listing, now: float) -> list[str]:
    if not run.is_readable:
        return [run.name, "", run.status, "", run.detail]
    age = duration(max(0.0, now - run.created_at))
    return [run.name, run.kind, run.status, age, one_line(run.detail, 100)]


@click.command()
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print the run's export.")
def status(folder: Folder, as_json: bool) -> None:
    """Show where a run stands."""
    snapshot = read(folder)
    if as_json:
        click.echo(json.dumps(export(snapshot)))
        return
    click.echo("\n".join([status_line(snapshot), *view_of(snapshot).facts()]))
    if snapshot.trials:
        live = (name for name, trial in snapshot.trials.items() if trial.open_attempt)
        rows = {name: row for name in live if (row := snapshot.of(name).last)}
        click.echo("\n".join(["", *view_of(snapshot).progress(rows)]))
    elif snapshot.kind == "map" and snapshot.goes_on:
        click.echo("\n".join(["", *view_of(snapshot).progress({})]))
    for line in ledger_lines(snapshot):
        click.echo(line)


@click.command()
@run_argument
def wait(folder: Folder) -> None:
    """Wait for a run to end.

    Exits 0 for FINISHED, 1 for ERRORED, 130 for ABORTED, and 3 if the run has no controller.
    """
    Run(folder).wait()
    snapshot = read(folder)
    click.echo(status_line(snapshot))
    exit_as(snapshot)


COMMANDS = (ls, status, why, logs, wait)
