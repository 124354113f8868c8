"""Finding a scheduler by its name."""

from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import cast

from runward._core.pool.placement import Node
from runward._model.errors import UsageError
from runward._values.arguments import closest
from runward.schedulers._allocations import AllocationSupport
from runward.schedulers._scheduler import Scheduler

_BUILT_IN = {
    "direct": "runward.schedulers._direct:Direct",
    "lsf": "runward.schedulers._lsf:Lsf",
    "pbs": "runward.schedulers._pbs:Pbs",
    "sge": "runward.schedulers._sge:GridEngine",
    "slurm": "runward.schedulers._slurm:Slurm",
}
_ALSO_KNOWN_AS = {"torque": "pbs", "openpbs": "pbs", "gridengine": "sge", "uge": "sge"}


class UnknownSchedulerError(UsageError):
    """No scheduler has this name, built in or installed."""


def get(name: str, *, refusals: Iterable[str] = (), queue_full: Iterable[str] = ()) -> Scheduler:
    """Return the scheduler of this name.

    `refusals` and `queue_full` are regular expressions for a site's own replies to a submission.
    """
    return _load(name)(refusals=refusals, queue_full=queue_full)


def allocations_of(name: str) -> AllocationSupport:
    """Return what this scheduler can do for allocations, even where its plugin won't load."""
    try:
        return _load(name)._allocations
    except UsageError:
        return _WithoutPlugin()


class _WithoutPlugin(AllocationSupport):
    """Serves an agent whose Python, in a container say, lacks the plugin that submitted its job.

    A plugin's jobs span nodes only if it subclasses a built-in, which recognises their environment.
    """

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, Node | None]:
        for support in map(allocations_of, _BUILT_IN):
            if support.given_nodes(environment):
                return support.place(environment)
        return super().place(environment)


def _load(name: str) -> type[Scheduler]:
    if name in _BUILT_IN:
        return cast("type[Scheduler]", resolve_name(_BUILT_IN[name]))
    # Imported late, and never for a built-in: the scan reads every installed package's metadata.
    from importlib.metadata import entry_points

    installed = entry_points(group="runward.schedulers")
    if name not in installed.names:
        names = sorted({*_BUILT_IN, *installed.names})
        close = closest(name.lower(), [*names, *_ALSO_KNOWN_AS])
        hint = f" (did you mean {_ALSO_KNOWN_AS.get(close, close)!r}?)" if close else ""
        message = f"there is no scheduler {name!r}{hint}; there are: {', '.join(names)}"
        raise UnknownSchedulerError(message)
    entry = installed[name]
    try:
        plugin = entry.load()
    except Exception as error:
        raise UsageError(f"the scheduler {name!r} ({entry.value}) won't load: {error}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, Scheduler)):
        raise UsageError(f"the scheduler {name!r} ({entry.value}) is not a subclass of Scheduler")
    return plugin
