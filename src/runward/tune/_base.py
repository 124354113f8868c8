"""The base classes that searchers and schedulers share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective
from runward._values.arguments import instance, one_of

Metric = str | Sequence[str] | None
Modes = Mode | Sequence[Mode] | None


def objectives_of(metric: Metric, mode: Modes) -> tuple[Objective, ...]:
    """Check a metric and its mode, or a list of each. Without both, there are no objectives."""
    metrics, modes = _listed(metric), _listed(mode)
    for name in metrics:
        instance("metric", name, str)
    for way in modes:
        one_of("mode", way, "max", "min")
    if metrics and modes and len(metrics) != len(modes):
        raise UsageError(f"give a mode for each metric: there are {len(modes)} for {metrics}")
    if len(set(metrics)) < len(metrics):
        raise UsageError(f"a metric is named twice in {metrics}")
    return tuple(map(Objective, metrics, modes))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def agreed(
    owner: object, metric: Metric, mode: Modes, sweep: Sequence[Objective]
) -> tuple[Objective, ...]:
    """The objectives of a searcher or scheduler that was given these, in a sweep that has those."""
    name = type(owner).__name__
    if not (sweep := sweep or objectives_of(metric, mode)):
        raise UsageError(
            f"{name} needs to know what is better: give TuneConfig a metric and a "
            'mode, as in TuneConfig(metric="loss", mode="min")'
        )
    metrics, modes = [each.metric for each in sweep], [each.mode for each in sweep]
    if _listed(metric) not in ([], metrics) or _listed(mode) not in ([], modes):
        theirs = (metrics, modes) if sweep[1:] else (metrics[0], modes[0])
        raise UsageError(
            f"{name} has metric={metric!r}, mode={mode!r}, but the sweep has "
            f"metric={theirs[0]!r}, mode={theirs[1]!r}. Give them to TuneConfig alone"
        )
    return tuple(sweep)


def require(owner: object, holds: bool, rule: str, value: object) -> None:
    if not holds:
        raise UsageError(f"{type(owner).__name__} needs {rule}, not {value!r}")


class StoredAsSettings:
    """An object that is pickled as its settings, without what it has learned."""

    _STORED: ClassVar[tuple[str, ...]]
    """The keys of the stored state. The attribute `_key` holds each, or is not set yet."""

    def __getstate__(self) -> dict[str, Any]:
        added = {key: item for key, item in vars(self).items() if not key.startswith("_")}
        stored = {key: getattr(self, f"_{key}", None) for key in self._STORED}
        return stored | ({"subclass_attributes": added} if added else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{key}": state.get(key) for key in self._STORED})
        vars(self).update(state.get("subclass_attributes", {}))
