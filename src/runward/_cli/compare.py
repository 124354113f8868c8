"""`runward compare`."""

import click

from runward._cli import completion
from runward._cli.common import tag_filter
from runward._model.errors import UsageError
from runward._values.words import columns


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1, shell_complete=completion.runs)
@tag_filter
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME[:min|:max]",
    help="Show this metric, and not the first six. May be repeated.",
)
@click.option(
    "--group-by",
    "keys",
    multiple=True,
    metavar="SETTING",
    help="Give the mean and spread of the runs that share this. May be repeated.",
)
def compare(
    names: tuple[str, ...], tags: tuple[str, ...], metrics: tuple[str, ...], keys: tuple[str, ...]
) -> None:
    """Show how runs differ in their settings and code, with their last and best metrics.

    RUN may be a pattern, such as 'lr-*'. A sweep stands for its trials.
    """
    from runward._present import comparison
    from runward.runs._comparing import summaries

    if not (names or tags):
        raise UsageError("name the runs to compare, or give a --tag")
    if not (runs := summaries(names, tags)):
        raise UsageError("no run or trial matches")
    shown = comparison.columns_for(runs, metrics)
    table = comparison.grouped(runs, keys, shown) if keys else comparison.table(runs, shown)
    click.echo("\n".join(columns(table)))
    if remarks := list(comparison.remarks(runs)):
        click.echo("\n".join(["", *remarks]))
    left_out = [x for x in comparison.metric_names(runs) if all(x != c.metric for c in shown)]
    if left_out and not metrics:
        click.echo(f"For --metric, there are also: {', '.join(left_out)}")
