"""The commands that only read."""

import json
import time

import click

from runward._cli.common import exit_as, headline, run_argument
from runward._cli.logs import logs
from runward._cli.why import why
from runward._controller import sweep_views, views
from runward._core.words import columns, duration, one_line
from runward._store.catalog import Catalog, Listing
from runward._store.export import export
from runward._store.folder import Folder, storage
from runward._store.snapshot import Snapshot
from runward.runs import Run


@click.command()
@click.argument("path", required=False, type=click.Path(exists=True, file_okay=False))
def ls(path: str | None) -> None:
    """List the runs in storage, or in PATH. The newest come last."""
    home, now = storage(path), time.time()
    rows = [_row(run, now) for run in Catalog(home).listings()]
    table = [["NAME", "KIND", "STATUS", "AGE", "DETAIL"], *rows]
    click.echo("\n".join(columns(table)) if rows else f"There are no runs in {home}.")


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
    snapshot = Snapshot.read(folder)
    if as_json:
        click.echo(json.dumps(export(snapshot)))
        return
    click.echo("\n".join([headline(snapshot), *views.aligned(views.facts(snapshot))]))
    if snapshot.trials:
        rows = {name: row for name in snapshot.trials if (row := snapshot.of(name).last)}
        click.echo("\n".join(["", *sweep_views.trial_table(snapshot, rows)]))


@click.command()
@run_argument
def wait(folder: Folder) -> None:
    """Wait for a run to end.

    Exits 0 for FINISHED, 1 for ERRORED, 130 for ABORTED, and 3 if the run has no controller.
    """
    Run(folder).wait()
    snapshot = Snapshot.read(folder)
    click.echo(headline(snapshot))
    exit_as(snapshot)


COMMANDS = (ls, status, why, logs, wait)
