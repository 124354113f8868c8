"""Searchers and schedulers take a metric and a mode of their own, or else the sweep's."""

from dataclasses import dataclass

from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective


@dataclass(frozen=True)
class OwnObjective:
    """The `metric` and `mode` that were given to `owner`. Either may have been left out."""

    owner: str
    metric: str | None
    mode: Mode | None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str | None):
            raise UsageError(
                f"{self.owner} ranks on one metric, given by name, not {self.metric!r}. "
                "To weigh several, report a metric that combines them"
            )
        if self.mode not in ("max", "min", None):
            raise UsageError(f'{self.owner} needs mode to be "max" or "min", not {self.mode!r}')

    @property
    def complete(self) -> Objective | None:
        return Objective(self.metric, self.mode) if self.metric and self.mode else None

    def resolve(self, sweep: Objective | None, *, may_differ: bool = False) -> Objective:
        """What to rank on. `may_differ` allows another metric than the sweep's, with its mode."""
        own = self.complete
        if sweep is None:
            if own is None:
                raise UsageError(
                    f"{self.owner} needs to know what is better: give TuneConfig a metric and a "
                    'mode, as in TuneConfig(metric="loss", mode="min")'
                )
            return own
        if may_differ and own is not None and own.metric != sweep.metric:
            return own
        if self.metric not in (None, sweep.metric) or self.mode not in (None, sweep.mode):
            raise UsageError(
                f"{self.owner} has metric={self.metric!r}, mode={self.mode!r}, but the sweep has "
                f"metric={sweep.metric!r}, mode={sweep.mode!r}. Give them to TuneConfig alone"
            )
        return sweep
