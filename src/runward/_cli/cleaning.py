"""`runward rm` and `runward gc`."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from runward._cli import completion
from runward._cli.common import age_s
from runward._model.errors import UsageError
from runward._store.folder import is_url
from runward._store.snapshot import Snapshot
from runward._values.words import columns, counted, size
from runward.runs._reading import matching, read, say

if TYPE_CHECKING:
    from runward._store.cleaning import Deletion

_older_than = click.option(
    "--older-than", metavar="AGE", callback=age_s, help="Only runs that ended this long ago: 7d."
)
_yes = click.option("--yes", "-y", is_flag=True, help="Don't ask.")


@click.command()
@click.argument("names", metavar="RUN...", nargs=-1, required=True, shell_complete=completion.runs)
@_older_than
@_yes
def rm(names: tuple[str, ...], older_than: int | None, yes: bool) -> None:
    """Delete runs that have ended. Files that runward didn't make are left.

    RUN may be a pattern, such as 'test-*'.
    """
    from runward._store import cleaning

    for deletion in _clean(names, older_than, cleaning.of_run, yes=yes):
        if (folder := deletion.snapshot.folder).root.exists():
            click.echo(f"Files that runward didn't make are left in {folder.root}")


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1, shell_complete=completion.runs)
@click.option(
    "--keep",
    default="best,last",
    type=click.Choice(["best,last", "last,best", "best", "last", "none"]),
    help="By default, best,last.",
)
@_older_than
@_yes
def gc(names: tuple[str, ...], keep: str, older_than: int | None, yes: bool) -> None:
    """Delete the other checkpoints of runs that have ended: by default, of all in storage."""
    from runward._store import cleaning

    kept = {*keep.split(",")} - {"none"}
    _clean(names, older_than, lambda run: cleaning.of_checkpoints(run, kept), yes=yes)


def _clean(
    names: tuple[str, ...],
    older_than: int | None,
    plan: "Callable[[Snapshot], Deletion]",
    *,
    yes: bool,
) -> "list[Deletion]":
    """A run that is named must be cleaned. One that a pattern has found may be passed over."""
    from runward._store import cleaning

    if url := next(filter(is_url, names), None):
        raise UsageError(f"give a run's name or its folder, and not the URL {url}")
    deletions: dict[str, Deletion] = {}
    for folder, is_named in matching(names):
        snapshot = read(folder)
        if time.time() - snapshot.tree.root.updated_at < (older_than or -1e9):
            continue
        try:
            deletion = plan(snapshot)
        except UsageError as error:
            if is_named:
                raise
            say(f"left as it is: {error}")
        else:
            deletions |= (
                {str(folder.path): deletion} if deletion.files or deletion.checkpoints else {}
            )
    if not (chosen := list(deletions.values())):
        click.echo("There is nothing to delete.")
        return []
    freed = [each.freed_bytes for each in chosen]
    click.echo("\n".join(columns(list(map(_row, chosen, freed)))))
    if not (yes or sys.stdin.isatty()):
        raise UsageError("nothing was deleted, since there is no terminal to ask at: give --yes")
    if not (yes or click.confirm(f"Delete these, and free {size(sum(freed))}?")):
        sys.exit(1)
    for deletion in chosen:
        cleaning.perform(deletion)
    click.echo(f"Freed {size(sum(freed))}.")
    return chosen


def _row(deletion: "Deletion", freed: int) -> list[str]:
    snapshot, checkpoints = deletion.snapshot, counted(len(deletion.checkpoints), "checkpoint")
    what = f"the run, with {checkpoints}" if deletion.files else checkpoints
    more = f", and {deletion.at_url} at its URL" if deletion.at_url else ""
    return [snapshot.folder.name, snapshot.status, what, size(freed) + more]


COMMANDS = (rm, gc)
