"""The base classes that searchers and schedulers share."""

from typing import Any, ClassVar

from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective


class StoredAsSettings:
    """An object that is pickled as its settings, without what it has learned."""

    _STORED: ClassVar[tuple[str, ...]]
    """The keys of the stored state. The attribute `_key` holds each, or is not set yet."""

    def __getstate__(self) -> dict[str, Any]:
        added = {key: item for key, item in vars(self).items() if not key.startswith("_")}
        stored = {key: getattr(self, f"_{key}", None) for key in self._STORED}
        return stored | ({"subclass_attributes": added} if added else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{key}": state[key] for key in self._STORED})
        vars(self).update(state.get("subclass_attributes", {}))


class OwnObjective(StoredAsSettings):
    """A searcher or scheduler that ranks trials on its own metric and mode, or else the sweep's."""

    _STORED: ClassVar[tuple[str, ...]] = ("metric", "mode", "objective")

    def __init__(self, metric: str | None, mode: Mode | None) -> None:
        if not isinstance(metric, str | None):
            raise UsageError(
                f"{type(self).__name__} ranks on one metric, given by name, not {metric!r}. "
                "To weigh several, report a metric that combines them"
            )
        self._require(mode in ("max", "min", None), 'mode to be "max" or "min"', mode)
        self._metric, self._mode = metric, mode

    @property
    def _own_objective(self) -> Objective | None:
        return Objective(self._metric, self._mode) if self._metric and self._mode else None

    def _set_objective(self, sweep: Objective | None, *, may_differ: bool = False) -> None:
        """Choose what to rank on. `may_differ` allows an own metric that is not the sweep's."""
        name, own = type(self).__name__, self._own_objective
        if own and (sweep is None or (may_differ and own.metric != sweep.metric)):
            self._objective = own
        elif sweep is None:
            raise UsageError(
                f"{name} needs to know what is better: give TuneConfig a metric and a "
                'mode, as in TuneConfig(metric="loss", mode="min")'
            )
        elif self._metric in (None, sweep.metric) and self._mode in (None, sweep.mode):
            self._objective = sweep
        else:
            raise UsageError(
                f"{name} has metric={self._metric!r}, mode={self._mode!r}, but the sweep has "
                f"metric={sweep.metric!r}, mode={sweep.mode!r}. Give them to TuneConfig alone"
            )

    def _require(self, holds: bool, rule: str, value: object) -> None:
        if not holds:
            raise UsageError(f"{type(self).__name__} needs {rule}, not {value!r}")
