"""The `runward` command."""

from typing import Any

import click

from runward import __version__
from runward._cli import (
    cleaning,
    compare,
    dashboard,
    doctor,
    export,
    fetch,
    looking,
    script,
    shells,
    show,
    steering,
    submit,
    sweep,
)
from runward._cli.map import map_
from runward._model.errors import RunwardError, UsageError


class _Commands(click.Group):
    """The CLI's group of commands. It turns an error into one line and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RunwardError, OSError) as error:
            click.echo(f"runward: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="runward")
def main() -> None:
    """Look after long computations.

    RUN is a path, or the name of a run in RUNWARD_STORAGE (by default ~/runward_results).
    CLUSTER:NAME is a run on the host of a cluster in runward.toml.
    """


for _command in (
    script.run,
    sweep.sweep,
    map_,
    submit.submit,
    doctor.doctor,
    dashboard.dashboard,
    export.export,
    fetch.fetch,
    show.show,
    compare.compare,
    *looking.COMMANDS,
    *steering.COMMANDS,
    *cleaning.COMMANDS,
):
    main.add_command(_command)
shells.register()
