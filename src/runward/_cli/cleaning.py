"""`runward rm` and `runward gc`."""

import sys

import click

from runward._cli import completion
from runward._cli.common import age_s
from runward._model.cleaning import Keep
from runward._model.errors import UsageError
from runward._values.words import columns, size
from runward.runs._reading import say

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

    RUN may be a pattern: 'test-*', or 'CLUSTER:test-*' for the runs on a host.
    """
    _clean(names, None, older_than, yes=yes)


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
    """Delete the other checkpoints of runs that have ended: by default, of all on this machine.

    'CLUSTER:*' is all the runs on a host, and the project copies there that no run uses.
    """
    _clean(names, frozenset(keep.split(",")) - {"none"}, older_than, yes=yes)


def _clean(names: tuple[str, ...], keep: Keep, older_than: int | None, *, yes: bool) -> None:
    from runward._present.cleaning import row_of, warning_of
    from runward.runs._cleaning import plans_for

    if not (plans := plans_for(names, keep, older_than)):
        click.echo("There is nothing to delete.")
        return
    click.echo("\n".join(columns([[x.name, x.status, *row_of(x.extent)] for x in plans])))
    for warning in filter(None, (warning_of(x.name, x.extent) for x in plans)):
        say(warning)
    freed = size(sum(each.extent.freed_bytes for each in plans))
    if not (yes or sys.stdin.isatty()):
        raise UsageError("nothing was deleted, since there is no terminal to ask at: give --yes")
    if not (yes or click.confirm(f"Delete these, and free {freed}?")):
        sys.exit(1)
    for plan in plans:
        for place in plan.perform():
            click.echo(f"Files that runward didn't make are left in {place}")
    click.echo(f"Freed {freed}.")


COMMANDS = (rm, gc)
