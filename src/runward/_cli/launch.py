"""The options with which `runward run` and `runward sweep` start a script's workers."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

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
from runward._model.retry import RetryPolicy
from runward._model.spec import Resources, Script
from runward._store.code.pickles import Code
from runward._store.intent import Intent
from runward._values.arguments import amount, optional
from runward.backends import Cluster, Local, Ray

if TYPE_CHECKING:
    from runward.train import UserCallback

_ANYTHING = "*"
_THIS_HOST = ("localhost", "127.0.0.1", "::1", "[::1]")
_LOGS = "each rank's output goes to the console and to its own log: see `runward logs --rank`"
_TRACKERS = {
    "mlflow": "MLflowCallback",
    "tensorboard": "TensorBoardCallback",
    "wandb": "WandbCallback",
}
_UNSUPPORTED = {
    **dict.fromkeys(("r", "redirects", "tee", "log-dir", "logs-specs"), _LOGS),
    "t": f"{_LOGS}. For a time limit, use --time",
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters"), _LOGS),
    **dict.fromkeys(("rdzv-conf", "local-addr"), "runward arranges where the workers meet"),
    "local-ranks-filter": _LOGS,
    "event-log-handler": "events go to the run's journal: see `runward status --json`",
    "monitor-interval": "failures are noticed at once",
    "numa-binding": "start runward under numactl, or bind by LOCAL_RANK in the script",
    "role": "there is one role; to name the run, use --name",
    "run-path": "scripts are always run that way",
    "shutdown-timeout": "use --grace-period",
    "signals-to-handle": "SIGTERM and SIGUSR1 are always taken as warnings of preemption",
    "virtual-local-rank": "ranks see all their GPUs, and choose by LOCAL_RANK",
}


class LaunchCommand(click.Command):
    """A command that takes a bare `--allow-change`, and advises on torchrun's other options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, self._fill_allow_change(args))
        except click.NoSuchOption as error:
            if advice := _UNSUPPORTED.get(error.option_name.lstrip("-").replace("_", "-")):
                raise UsageError(f"leave torchrun's {error.option_name} out: {advice}") from None
            advice = "A scheduler's own options go in --directive."
            raise click.UsageError(f"{error.format_message()} {advice}", ctx) from None

    def _fill_allow_change(self, args: list[str]) -> list[str]:
        """`--allow-change` may have no key, so the word after it may be the script."""
        options = [each for each in self.params if isinstance(each, click.Option)]
        with_value = {name for each in options if not each.is_flag for name in each.opts}
        args, at = list(args), 0
        while at < len(args) - 1 and args[at].startswith("-") and args[at] != "--":
            is_file = not {"-m", "--module", "--no-python", "--no_python"} & {*args[:at]}
            is_key = is_file and at + 2 < len(args) and not args[at + 1].endswith(".py")
            if args[at] == "--allow-change" and (args[at + 1].startswith("-") or not is_key):
                args[at] += f"={_ANYTHING}"
            at += 2 if args[at] in with_value else 1
        return args


def _option(name: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    """Declare an option, and a hidden twin with underscores, since torchrun takes both."""

    def decorate(command: Any) -> Any:
        key = name.replace("-", "_")
        if key != name:
            hidden: Any = settings | {"hidden": True, "default": None, "expose_value": False}
            click.option(f"--{key}", f"_{key}", callback=_pass_to_dashed, is_eager=True, **hidden)(
                command
            )
        return click.option(f"--{name}", *aliases, key, **settings)(command)

    return decorate


def _pass_to_dashed(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None and option.name:
        ctx.default_map = {**(ctx.default_map or {}), option.name[1:]: value}


_OPTIONS = [
    _option(
        "nproc-per-node",
        "--ntasks-per-node",
        metavar="N|gpu|cpu|auto",
        help="Workers on each node: 1. On this machine, MIN:MAX makes the run elastic.",
    ),
    _option(
        "max-restarts",
        type=click.IntRange(-1),
        help="Restart this often, after exceptions too. By default 3, for lost workers only.",
    ),
    click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m."),
    _option("no-python", is_flag=True, help="SCRIPT is a program."),
    _option(
        "master-port", type=click.IntRange(0, 65535), help="By default, a new one each attempt."
    ),
    click.option("--name", help="Under the name of an earlier run, that run is carried on."),
    click.option(
        "--allow-change",
        "allowed",
        multiple=True,
        metavar="[KEY]",
        help="Carry that run on though this argument has changed. With no key, whatever has.",
    ),
    click.option("--fresh", is_flag=True, help="Move that run aside, and start anew."),
    click.option(
        "--hang-timeout", type=float, metavar="SECONDS", help="Restart after this silence."
    ),
    click.option("--grace-period", type=float, metavar="SECONDS", help="Before SIGKILL: 5."),
    _option(
        "start-method",
        type=click.Choice(["fork", "spawn"]),
        help="spawn gives each worker a new interpreter, with nothing imported.",
    ),
    backend_option,
    _option(
        "nnodes",
        "--nodes",
        "-N",
        default="1",
        metavar="N|MIN:MAX",
        help="The number of nodes, on Slurm or Ray. A range makes the run elastic.",
    ),
    click.option("--tasks", "--ntasks", "-n", type=click.IntRange(1), help="Workers in all."),
    click.option(
        "--cpus-per-proc",
        "--cpus",
        "--cpus-per-task",
        "-c",
        "cpus_per_proc",
        type=click.IntRange(1),
        help="CPUs to set aside for each worker.",
    ),
    click.option(
        "--gpus-per-proc", "--gpus-per-task", type=click.IntRange(0), help="Likewise, GPUs."
    ),
    click.option("--gpus", "--gpus-per-node", type=click.IntRange(0), help="GPUs on each node."),
    scheduler_options(short_time=False),
    input_option,
    click.option(
        "--start-from",
        metavar="RUN[:best]|FOLDER",
        shell_complete=completion.runs,
        help="What get_checkpoint() gives, until the run has a checkpoint of its own.",
    ),
    after_option,
    tag_option,
    click.option(
        "--track",
        "trackers",
        multiple=True,
        type=click.Choice(list(_TRACKERS)),
        help="Log there too, as that tracker's own variables say. May be repeated.",
    ),
    detach_option,
    click.option(
        "--standalone", is_flag=True, expose_value=False, help="Always so. For torchrun users."
    ),
    _option("node-rank", type=click.IntRange(0, 0), hidden=True, expose_value=False),
    _option("master-addr", hidden=True),
    _option("rdzv-endpoint", hidden=True),
    _option("rdzv-backend", type=click.Choice(["c10d", "static"]), hidden=True, expose_value=False),
    _option("rdzv-id", hidden=True, expose_value=False),
]


def launch_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch(Layout):
    """Those options, as they were typed."""

    max_restarts: int | None
    module: bool
    no_python: bool
    master_port: int | None
    name: str | None
    allowed: tuple[str, ...]
    fresh: bool
    hang_timeout: float | None
    grace_period: float | None
    start_method: Literal["fork", "spawn"] | None
    start_from: str | None
    after: tuple[str, ...]
    tags: tuple[str, ...]
    trackers: tuple[str, ...]
    detach: bool
    on: str
    inputs: tuple[str, ...]
    master_addr: str | None
    rdzv_endpoint: str | None

    def placed(self) -> tuple[Local | Cluster | Ray, Resources]:
        """The backend with its settings, and what each worker needs."""
        from runward.train._backends import find_backend

        backend = find_backend(self.on)
        _check_rendezvous(self.master_addr, self.rdzv_endpoint)
        resources, settings = self.fitted_to(backend)
        if self.grace_period is not None:
            settings["grace_period_s"] = amount(
                "--grace-period", self.grace_period, allow_zero=True
            )
        if isinstance(backend, Cluster):  # With no host, the files are where they are needed.
            from runward._batch.settings import lines_of

            settings["inputs"] = (*lines_of("inputs", backend.inputs), *self.inputs)
        method = self.start_method or backend.start_method
        return dataclasses.replace(backend, start_method=method, **settings), resources

    def script(self, argv: Sequence[str]) -> Script:
        if self.module and self.no_python:
            raise UsageError("give -m or --no-python, not both")
        form: Any = "module" if self.module else "program" if self.no_python else "file"
        return Script(tuple(argv), form, self.master_port)

    @property
    def retry(self) -> RetryPolicy:
        restarts = self.max_restarts
        return RetryPolicy() if restarts is None else RetryPolicy(restarts, any_error=True)

    @property
    def hang_timeout_s(self) -> float | None:
        return optional(amount, "--hang-timeout", self.hang_timeout)

    @property
    def allowed_changes(self) -> bool | tuple[str, ...]:
        keys = tuple(key.strip() for each in self.allowed for key in each.split(","))
        return _ANYTHING in keys or keys

    @property
    def callbacks(self) -> "list[UserCallback]":
        from runward import train

        return [getattr(train, _TRACKERS[name])() for name in dict.fromkeys(self.trackers)]

    def start(self, intent: Intent, code: Sequence[Code]) -> None:
        from runward._controller import main

        if self.detach:
            main.detach(intent, code)
            click.echo(intent.folder.name)
        else:
            exit_as(main.run_controller(intent, code).snapshot)


def _check_rendezvous(master_addr: str | None, rdzv_endpoint: str | None) -> None:
    here = (*_THIS_HOST, os.uname().nodename)
    for address in filter(None, (master_addr, rdzv_endpoint)):
        if address not in here and address.rpartition(":")[0] not in here:
            raise UsageError(f"runward arranges where the workers meet, so leave {address} out")
