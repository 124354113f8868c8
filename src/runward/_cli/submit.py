"""`runward submit`."""

import dataclasses
import os
import warnings
from typing import Any

import click

from runward._cli import completion
from runward._cli.common import after_option, detach_option, exit_as, tag_option
from runward._cli.resources import scheduler_options
from runward._model.errors import UsageError

_OTHER_SPELLINGS = {
    theirs: ours
    for ours, spellings in {
        "--on": "--cluster --scheduler --backend",
        "--name": "-J --job-name",
        "--gpus": "-G",
        "--time": "--walltime",
    }.items()
    for theirs in spellings.split()
}


class _Submit(click.Command):
    """A command that notes a `--` before the words, and gives advice on sbatch's options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = list(args)
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ours = _OTHER_SPELLINGS.get(error.option_name)
            advice = f"Here it is {ours}." if ours else "A scheduler's options go in --directive."
            problem = error.message if ours else error.format_message()
            raise click.UsageError(f"{problem} {advice}", ctx) from None
        before = typed[: len(typed) - len(ctx.params.get("words") or ())]
        ctx.params["is_command"] = before[-1:] == ["--"]
        return rest


@click.command(cls=_Submit, context_settings={"allow_interspersed_args": False})
@click.option(
    "--on",
    metavar="CLUSTER",
    help="A cluster in runward.toml, or a scheduler's name.",
    shell_complete=completion.clusters,
)
@click.option("--host", help="Reach the scheduler over SSH.")
@click.option("--name", help="The run's name. If a job of this name is live, it is adopted.")
@click.option("--nodes", "-N", type=int)
@click.option("--tasks", "--ntasks", "-n", type=int, help="In all.")
@click.option("--cpus", "--cpus-per-task", "-c", type=int, help="For each task.")
@click.option("--gpus", "--gpus-per-node", type=int, help="On each node.")
@scheduler_options(short_time=True)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="PATH",
    help="Copy this to the job.",
    shell_complete=completion.files,
)
@click.option("--output", "outputs", multiple=True, metavar="PATTERN", help="Copy these back.")
@click.option("--max-failures", type=int, default=3, help="Resubmissions after losing a node.")
@click.option("--max-preemption-failures", type=int, default=-1, help="After preemption.")
@click.option("--max-continuations", type=int, default=0, help="After reaching the time limit.")
@click.option("--retry-on", multiple=True, type=int, metavar="CODE", help="Retry this exit code.")
@click.option("--dry-run", is_flag=True, help="Print the script, and submit nothing.")
@after_option
@tag_option
@detach_option
@click.argument(
    "words",
    nargs=-1,
    required=True,
    metavar="SCRIPT [ARGS]... | -- COMMAND...",
    shell_complete=completion.files,
)
def submit(
    words: tuple[str, ...],
    is_command: bool,
    on: str | None,
    host: str | None,
    dry_run: bool,
    detach: bool,
    **settings: Any,
) -> None:
    """Run a batch script, or a command, exactly once. Options go before the script.

    Ctrl-C cancels the job. If the terminal closes it runs on, and `runward resume` adopts it.
    Exits 0 for FINISHED, 1 for ERRORED and 130 for ABORTED.
    """
    from runward._batch.settings import as_typed, find_cluster
    from runward.jobs import Job

    if on is None:
        raise UsageError("say where to run it, before the script: --on slurm, or a cluster's name")
    cluster = find_cluster(on)
    backend = dataclasses.replace(cluster, host=cluster.host if host is None else host)
    settings = as_typed(cluster, settings)
    script, args = (words, ()) if is_command else (words[0], words[1:])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        job = Job(script, args=args, backend=backend, **settings)
    for warning in (*(each.message for each in caught), *_misplaced(args)):
        click.echo(f"runward: warning: {warning}", err=True)
    if dry_run:
        click.echo(os.fsencode(job._script()), nl=False)
        if job._spec.script is not None:
            click.echo(
                b"\n# The file `script`, which the lines above run:\n" + job._spec.script, nl=False
            )
    elif detach:
        click.echo(job.start().name)
    else:
        exit_as(job._see_through())


def _misplaced(args: tuple[str, ...]) -> list[str]:
    """Warn of our options after the script. It is no error, as the script may have them too."""
    ours = {name for param in submit.params for name in param.opts if name.startswith("--")}
    found = ", ".join(name for arg in args if (name := arg.partition("=")[0]) in ours)
    return [f"the script is given {found}. Options for runward go before it"] if found else []
