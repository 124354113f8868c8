"""`runward fetch`."""

import click

from runward._cli import completion
from runward._cli.common import run_argument
from runward._store.folder import Folder
from runward.runs._reading import read


@click.command()
@run_argument
@click.option("--best", is_flag=True, help="The best checkpoint, or that of a sweep's best trial.")
@click.option("--checkpoint", metavar="NAME", help="The checkpoint of this name.")
@click.option("--path", metavar="PATH", help="A file or a folder that the run has written.")
@click.option(
    "--to", metavar="PATH", help="By default, a new name here.", shell_complete=completion.files
)
def fetch(
    folder: Folder, best: bool, checkpoint: str | None, path: str | None, to: str | None
) -> None:
    """Copy a run's latest checkpoint here, and print where it is.

    The copy appears whole or not at all. A transfer that was cut short goes on where it stopped.
    """
    from runward.runs import _fetching

    click.echo(_fetching.fetch(read(folder), to, is_best=best, checkpoint=checkpoint, path=path))
