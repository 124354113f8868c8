"""`runward map`."""

import dataclasses
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from runward._cli import completion
from runward._cli.common import (
    after_option,
    backend_option,
    detach_option,
    exit_as,
    input_option,
    tag_option,
)
from runward._cli.resources import scheduler_options
from runward._cli.script_layout import Layout
from runward._model.errors import UsageError

MAX_LINE = 128 * 1024
"""Linux passes no longer argument to a program."""


@click.command("map", context_settings={"allow_interspersed_args": False})
@click.option(
    "--items",
    type=click.File("rb"),
    metavar="FILE",
    help="One on each line. By default, standard input.",
)
@click.option(
    "--name", help="Under the name of an earlier map, only what is new or failed is done."
)
@backend_option
@click.option("--cpus", "-c", type=float, default=1, help="For each task.")
@click.option("--gpus", type=float, default=0, help="For each task. A fraction shares a GPU.")
@click.option("--timeout", metavar="TIME", help="For each task, such as 90s or 10m.")
@click.option(
    "--max-workers", "-j", type=click.IntRange(1), help="The most tasks that run at once."
)
@click.option("--max-jobs", type=click.IntRange(1), help="The most batch jobs at once: 4.")
@scheduler_options(short_time=True, memory_for="For each task")
@input_option
@click.option(
    "--allow-change", is_flag=True, help="Keep the earlier values though the command has changed."
)
@click.option("--fresh", is_flag=True, help="Move the earlier map aside, and start anew.")
@after_option
@tag_option
@detach_option
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=completion.files
)
def map_(
    command: tuple[str, ...],
    items: BinaryIO | None,
    on: str,
    max_jobs: int | None,
    inputs: tuple[str, ...],
    allow_change: bool,
    detach: bool,
    **options: Any,
) -> None:
    """Run a command once for each item, which takes the place of {}. Options go before it.

    `runward logs` prints what the tasks have printed. Exits 0 for FINISHED, 1 for ERRORED and 130
    for ABORTED.
    """
    from runward._batch.settings import lines_of
    from runward._controller import main
    from runward.backends import Cluster
    from runward.jobs import Map
    from runward.train._backends import find_backend

    backend = find_backend(on)
    for_jobs = ("time_limit", "queue", "account", "qos", "directives", "setup")
    layout = Layout(nnodes="1", memory=None, **{key: options.pop(key) for key in for_jobs})
    settings = layout.fitted_to(backend)[1]
    settings.pop("workers_per_node", None)
    if isinstance(backend, Cluster):
        settings["inputs"] = (*lines_of("inputs", backend.inputs), *inputs)
        settings["max_jobs"] = max_jobs or backend.max_jobs
    if items is None and sys.stdin.isatty():
        raise UsageError("give the items in a file, with --items, or on standard input")
    if not (lines := list(_items_in(items or sys.stdin.buffer))):
        raise UsageError(
            f"there is no item in {Path(items.name).name if items else 'standard input'}"
        )
    backend = dataclasses.replace(backend, **settings)
    mapped = Map(command, lines, backend=backend, allow_changes=allow_change, **options)
    mapped._starter = "map"
    if detach:
        click.echo(mapped.start().name)
    else:
        exit_as(main.run_controller(*mapped._prepare()).snapshot)


def _items_in(file: BinaryIO) -> Iterator[str]:
    """Blank lines are left out, and so is white space around an item."""
    from runward._store.tasks.items import MAX_ITEMS

    text = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        if "\0" in line:
            raise UsageError(
                f"line {number} of the items has a NUL. Save them as UTF-8, one on each line"
            )
        if len(line) == MAX_LINE or number > 2 * MAX_ITEMS:
            raise UsageError(f"the items can have {MAX_ITEMS:,} lines at most, of 128 KiB each")
        if item := line.strip():
            yield item
