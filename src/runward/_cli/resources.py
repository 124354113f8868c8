"""The options for a scheduler that `run` and `submit` share, in sbatch's spellings too."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]


def scheduler_options(*, short_time: bool, memory_for: str = "On each node") -> Decorator:
    """`-t` is left to a command that has no other use for it, as torchrun has."""
    options = [
        click.option("--memory", "--mem", metavar="SIZE", help=f"{memory_for}, such as 4G."),
        click.option(
            "--time",
            "--time-limit",
            *["-t"] * short_time,
            "time_limit",
            help="Such as 90m, 1h30m or 1-12:00:00.",
        ),
        click.option("--queue", "--partition", "-p", "queue"),
        click.option("--account", "-A"),
        click.option("--qos", "-q"),
        click.option(
            "--directive", "directives", multiple=True, help="An option in the scheduler's words."
        ),
        click.option("--setup", multiple=True, metavar="LINE", help="A shell line to run first."),
    ]

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
