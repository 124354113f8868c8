"""`runward why`: a run's failures, and the stacks of its workers if it is live."""

import click

from runward._cli.common import run_argument, status_line
from runward._present.why import findings, what_next
from runward._store import caches, requests
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward.runs._steering import watch

STACKS_WAIT_S = 10.0


@click.command()
@run_argument
def why(folder: Folder) -> None:
    """Explain a run's failures, and what to do next. For a live run, show the workers' stacks."""
    snapshot = Snapshot.read(folder)
    sections = [
        status_line(snapshot),
        *(finding.text for finding in findings(snapshot)),
        _stacks(snapshot),
        what_next(snapshot),
    ]
    click.echo("\n\n".join(filter(None, sections)))


def _stacks(snapshot: Snapshot) -> str:
    if not snapshot.attended or not snapshot.run.open_attempt or snapshot.trials:
        return ""
    try:
        request = requests.send(snapshot.folder, requests.Kind.STACKS, snapshot.journal.segments)
    except PermissionError:
        return "Only the run's owner can ask for its stacks."
    reply = requests.reply_path(request)
    try:
        for now in watch(snapshot.folder, STACKS_WAIT_S):
            if caches.exists(reply):
                stacks = reply.read_text(encoding="utf-8")
                return f"Now: {stacks}" if stacks else ""
            if not now.attended:
                return ""
        return f"The controller gave no stacks within {STACKS_WAIT_S:g} s. It may be suspended."
    finally:
        request.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)
