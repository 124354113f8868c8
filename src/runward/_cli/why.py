"""`runward why`: a run's failures, and the stacks of its workers if it is live."""

import click

from runward._cli.common import run_argument, status_line
from runward._present.why import findings, what_next
from runward._store.folder import Folder
from runward.runs._reading import read
from runward.runs._steering import stacks


@click.command()
@run_argument
def why(folder: Folder) -> None:
    """Explain a run's failures, and what to do next. For a live run, show the workers' stacks."""
    snapshot = read(folder)
    sections = [
        status_line(snapshot),
        *(finding.text for finding in findings(snapshot)),
        stacks(folder),
        what_next(snapshot),
    ]
    click.echo("\n\n".join(filter(None, sections)))
