"""Finding a scheduler by its name."""

from collections.abc import Iterable
from pkgutil import resolve_name

from runward._model.errors import UsageError
from runward.schedulers._scheduler import Scheduler

_BUILT_IN = {
    "direct": "runward.schedulers._direct:Direct",
    "lsf": "runward.schedulers._lsf:Lsf",
    "pbs": "runward.schedulers._pbs:Pbs",
    "sge": "runward.schedulers._sge:GridEngine",
    "slurm": "runward.schedulers._slurm:Slurm",
}
_ALSO_KNOWN_AS = {"torque": "pbs", "openpbs": "pbs", "gridengine": "sge", "uge": "sge"}


def get(name: str, *, refusals: Iterable[str] = (), queue_full: Iterable[str] = ()) -> Scheduler:
    """The scheduler of this name.

    `refusals` and `queue_full` are regular expressions for a site's own replies to a submission.
    """
    plugin: type[Scheduler] = resolve_name(_BUILT_IN[name]) if name in _BUILT_IN else _load(name)
    return plugin(refusals=refusals, queue_full=queue_full)


def _load(name: str) -> type[Scheduler]:
    # Imported late, and never for a built-in: the scan reads every installed package's metadata.
    from difflib import get_close_matches
    from importlib.metadata import entry_points

    installed = entry_points(group="runward.schedulers")
    if name not in installed.names:
        names = sorted({*_BUILT_IN, *installed.names})
        close = get_close_matches(name.lower(), [*names, *_ALSO_KNOWN_AS], n=1)
        hint = f" (did you mean {_ALSO_KNOWN_AS.get(close[0], close[0])!r}?)" if close else ""
        raise UsageError(f"there is no scheduler {name!r}{hint}; there are: {', '.join(names)}")
    entry = installed[name]
    try:
        plugin = entry.load()
    except Exception as error:
        raise UsageError(f"the scheduler {name!r} ({entry.value}) won't load: {error}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, Scheduler)):
        raise UsageError(f"the scheduler {name!r} ({entry.value}) is not a subclass of Scheduler")
    return plugin
