"""`runward dashboard`."""

import os

import click

from runward._model.errors import UsageError
from runward._store.folder import storage
from runward._values.words import needs_extra

DEFAULT_PORT = 8740


@click.command()
@click.argument("path", required=False, type=click.Path(exists=True, file_okay=False))
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="The port on 127.0.0.1. With 0, any that is free.",
)
def dashboard(path: str | None, port: int) -> None:
    """Serve a live web page of the runs in storage, or in PATH.

    The address that it prints has a token in it. Set RUNWARD_DASHBOARD_TOKEN to choose the token,
    and RUNWARD_METRICS_TOKEN to give Prometheus one that opens only /metrics.
    """
    try:
        from runward._dashboard.server import serve
    except ModuleNotFoundError:
        raise UsageError(needs_extra("the dashboard", "dashboard")) from None
    # Runs that are resumed from the page inherit this environment, and have no use for the tokens.
    token = os.environ.pop("RUNWARD_DASHBOARD_TOKEN", None)
    serve(storage(path), port, token, os.environ.pop("RUNWARD_METRICS_TOKEN", None))
