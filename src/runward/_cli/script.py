"""`runward run`, which stands in for torchrun."""

from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from runward._cli import completion
from runward._cli.launch import Launch, LaunchCommand, launch_options
from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective, Origin, RetentionPolicy, TrainSpec
from runward._store.intent import Intent


@click.command(cls=LaunchCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--metric", metavar="NAME", help="What the best checkpoint is chosen on. It may be printed."
)
@click.option("--mode", type=click.Choice(["min", "max"]), help="For the metric.")
@click.option(
    "--metric-regex", metavar="REGEX", help="Finds the metric in a line, in its only group."
)
@launch_options
@click.argument("script", shell_complete=completion.files)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.files)
def run(
    script: str,
    arguments: tuple[str, ...],
    metric: str | None,
    mode: Mode | None,
    metric_regex: str | None,
    **options: Any,
) -> None:
    """Run a script on several workers, as torchrun does. Options go before the script.

    Exits 0 for FINISHED, 1 for ERRORED and 130 for ABORTED.
    """
    from runward._store.code.contents import with_inputs
    from runward._values.arguments import tag_list
    from runward.runs._chains import references
    from runward.runs._forking import starting_point
    from runward.train import RunConfig
    from runward.train._backends import backend_spec, run_folder
    from runward.train._listeners import callbacks_code
    from runward.train._scripts import with_script

    launch = Launch(**options)
    (backend, resources), task = launch.placed(), launch.script([script, *arguments])
    objective = Objective(metric, mode) if metric and mode else None
    if objective:
        from runward.tune import Command

        reader = Command([script], metric_regex=metric_regex)
        task = replace(task, printout=reader._printout([objective.metric]))
    elif metric is not None or mode or metric_regex:
        raise UsageError("give --metric and --mode together, as in --metric val_loss --mode min")
    callbacks = callbacks_code(RunConfig(callbacks=launch.callbacks))
    settings = TrainSpec(
        task,
        Origin("", (), "", ""),
        resources,
        launch.retry,
        launch.hang_timeout_s,
        RetentionPolicy(objective=objective),
        backend=backend_spec(backend),
        callbacks_code=callbacks.name if callbacks else None,
    )
    folder = run_folder(launch.name, None, Path(script).stem, backend)
    after = references(launch.after, folder, settings.backend)
    settings = replace(settings, after=after, tags=tag_list(launch.tags))
    start, held = starting_point(launch.start_from, folder, settings, fresh=launch.fresh)
    spec, source = with_script(replace(settings, start_from=start), task, snapshot=backend.snapshot)
    spec, allowed = with_inputs(spec, folder), launch.allowed_changes
    intent = Intent(str(folder.root), spec, allowed=allowed, fresh=launch.fresh)
    launch.start(intent, [*source, *held, *filter(None, [callbacks])])
