"""The commands that ask something of a run."""

import click

from runward._cli.common import detach_option, exit_as, run_argument, status_line
from runward._model.states import State
from runward._present.why import what_next
from runward._store.folder import Folder
from runward.runs import _steering
from runward.runs._reading import read


@click.command()
@run_argument
def abort(folder: Folder) -> None:
    """Stop a run, with all its processes. It can be resumed later.

    Exits 0 only if the run is ABORTED, or had already ended.
    """
    _steering.abort(folder)
    click.echo(status_line(read(folder)))


@click.command()
@run_argument
def pause(folder: Folder) -> None:
    """Let no new attempt or trial start until `resume`. Workers that run are left running."""
    was_taken = _steering.pause(folder)
    click.echo(status_line(read(folder)))
    if not was_taken:
        click.echo("Nothing was paused: only a live controller can do that.", err=True)


@click.command()
@run_argument
@click.option("--failed", is_flag=True, help="Run a sweep's errored trials again too.")
@detach_option
def resume(folder: Folder, failed: bool, detach: bool) -> None:
    """Carry a run on from its last checkpoint.

    A live controller is told to go on. Otherwise this becomes the controller, until the run ends.
    A sweep's aborted trials go on too, and SWEEP/TRIAL names one that was aborted or has errored.
    It runs the code that was saved with the run: `runward why` says how to use a fix.
    """
    took_over = _steering.resume(folder, detach=detach, failed=failed)
    snapshot = read(folder)
    if took_over and not detach:
        exit_as(snapshot)
    click.echo(status_line(snapshot))
    if not took_over and snapshot.run.state is State.FINISHED:
        click.echo(
            f"Nothing was resumed, as it has finished. {what_next(snapshot)}".strip(), err=True
        )
    elif not took_over and snapshot.run.is_aborting:
        again = f"Once the run is ABORTED, this starts it again: runward resume {folder.handle}"
        click.echo(f"An abort came first. {again}", err=True)


@click.command()
@run_argument
@click.argument("workers", type=int)
def resize(folder: Folder, workers: int) -> None:
    """Ask an elastic run for a number of workers within its range.

    The group changes at its next save, and grows as nodes can be had.
    """
    _steering.resize(folder, workers)
    click.echo(status_line(read(folder)))


COMMANDS = (abort, pause, resize, resume)
