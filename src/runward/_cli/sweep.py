"""`runward sweep`, which runs a command once for each of many configs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from runward._cli import completion
from runward._cli.launch import Launch, LaunchCommand, launch_options
from runward._cli.parameters import Parameters, call_of
from runward._model.errors import UsageError
from runward._values.units import parse_duration_s


@click.command(cls=LaunchCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUES",
    help="A list such as 2,4,8, or a domain such as 'loguniform(1e-5,1e-1)'. May be repeated.",
)
@click.option(
    "--metric", "metrics", multiple=True, help="What trials are ranked on. May be repeated."
)
@click.option(
    "--mode", "modes", multiple=True, type=click.Choice(["min", "max"]), help="For each metric."
)
@click.option(
    "--metric-regex", metavar="REGEX", help="Finds the metric in a line, in its only group."
)
@click.option("--samples", type=int, default=1, help="How many trials, or passes over a grid: 1.")
@click.option("--search", type=click.Choice(["random", "optuna"]), default="random")
@click.option(
    "--scheduler",
    metavar="NAME",
    help="asha, median, hyperband or pbt, perhaps with arguments: 'asha(grace_period=5)'.",
)
@click.option("--max-concurrent", type=click.IntRange(1), metavar="N", help="Trials at once.")
@click.option("--time-budget", metavar="TIME", help="Stop all trials after this long, such as 8h.")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Makes the search repeatable.")
@launch_options
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, shell_complete=completion.files
)
def sweep(
    command: tuple[str, ...],
    params: tuple[str, ...],
    metrics: tuple[str, ...],
    modes: tuple[str, ...],
    metric_regex: str | None,
    samples: int,
    search: str,
    scheduler: str | None,
    max_concurrent: int | None,
    time_budget: str | None,
    seed: int | None,
    **options: Any,
) -> None:
    """Run a command once for each config, with the values in place of each {NAME}.

    {trial} is a trial's name, and {trial_dir} a folder of its own. Unless the script calls
    report(), the metric is read from what it prints. Each trial is started as by `runward run`.

    Exits 0 for FINISHED, 1 for ERRORED and 130 for ABORTED.
    """
    from runward import tune
    from runward.train._backends import run_folder
    from runward.tune._planning import planned_sweep

    launch, parameters = Launch(**options), Parameters.parse(params, has_grids=search == "random")
    if len(metrics) != len(modes):
        raise UsageError("give a --mode for each --metric, as in --metric val_loss --mode min")
    if not metrics and (
        needy := "--scheduler" * bool(scheduler) or "--search" * (search != "random")
    ):
        raise UsageError(
            f"{needy} needs to know what is better, as in --metric val_loss --mode min"
        )
    if samples < 1 and not (samples == -1 and time_budget):
        raise UsageError(f"--samples must be 1 or more, or -1 with a --time-budget, not {samples}")
    if launch.master_port and max_concurrent != 1:
        raise UsageError("trials can't share a --master-port: leave it out, and each gets its own")
    trainable = tune.Command(command, metric_regex=metric_regex)
    task = launch.script(command) if launch.module or launch.no_python else trainable._script
    trainable._script = replace(
        task, master_port=launch.master_port, spellings=parameters.spellings
    )
    (backend, trainable._resources), trainable._retry = launch.placed(), launch.retry
    given_modes: Any = modes
    config = tune.TuneConfig(
        metric=metrics or None,
        mode=given_modes or None,
        search_alg=_optuna() if search == "optuna" else None,
        scheduler=call_of(scheduler, _schedulers(parameters.space)) if scheduler else None,
        num_samples=samples,
        max_concurrent_trials=max_concurrent,
        time_budget_s=None if time_budget is None else parse_duration_s(time_budget),
        seed=seed,
    )
    run_config = tune.RunConfig(
        backend=backend,
        failure_config=tune.FailureConfig(hang_timeout_s=launch.hang_timeout_s),
        callbacks=launch.callbacks,
        allow_changes=launch.allowed_changes,
        fresh=launch.fresh,
        start_from=launch.start_from,
        after=launch.after,
        tags=launch.tags,
    )
    folder = run_folder(launch.name, None, Path(task.argv[0]).stem, backend)
    launch.start(*planned_sweep(trainable, parameters.space, config, run_config, folder, "sweep"))


def _optuna() -> Any:
    from runward.tune.search.optuna import OptunaSearch

    return OptunaSearch()


def _schedulers(space: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """A script knows its own length, so ASHA cuts none short unless it is given a `max_t`."""
    from runward.tune import schedulers
    from runward.tune.schedulers._ranking import NO_LIMIT

    return {
        "asha": partial(schedulers.ASHAScheduler, max_t=NO_LIMIT),
        "median": schedulers.MedianStoppingRule,
        "hyperband": schedulers.HyperBandScheduler,
        "pbt": partial(schedulers.PopulationBasedTraining, hyperparam_mutations=space),
    }
