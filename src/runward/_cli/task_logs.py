"""`runward logs` for a map, whose tasks' output is stored with their results."""

import math

import click

from runward._model.errors import UsageError
from runward._model.tasks import TaskResult
from runward._os.terminal import Terminal
from runward._present import failures
from runward._store.folder import Folder
from runward._values.words import one_line
from runward.runs._reading import watch


def print_tasks(folder: Folder, item: str | None, *, follow: bool) -> None:
    """Without `follow`, in the items' order. One task's output is printed as it was written."""
    from runward._store.tasks.items import name_of
    from runward.runs._values import Values, results_of

    results, told, is_found = None, 0, False
    for snapshot in watch(folder, math.inf if follow else 0, is_whole=True):
        results = results or results_of(snapshot)
        results.update()
        new, told = results.order[told:], len(results.order)
        for position in sorted(new):
            result = results[position]
            if item is None:
                _print_labelled(result)
            elif result.item == name_of(item) and (
                not result.item.endswith(" ...") or str(Values(folder).item(position)) == item
            ):
                is_found = True
                click.echo(result.output, nl=False)
                click.echo(result.errors, nl=False, err=True)
                if result.fault:
                    click.echo(failures.told([result.fault], "runward: the task"), err=True)
        if not snapshot.goes_on or is_found:
            break
    if item is not None and not is_found:
        raise UsageError(f"{folder.name} has no task {item!r} that has ended and printed anything")


def _print_labelled(result: TaskResult) -> None:
    for data in filter(None, (result.output, result.errors)):
        terminal, label = Terminal(), one_line(result.item, 60)
        lines = [*terminal.feed(data), *terminal.finish()]
        click.echo("".join(f"[{label}] {line}\n" for line in lines), nl=False)
