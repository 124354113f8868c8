"""What a worker reports. `_values.metrics` makes and reads the stored form of metrics."""

from typing import Any, Literal

from runward._model.data import Data

Metrics = dict[str, Any]

Mode = Literal["max", "min"]

COUNTERS = ("global_step", "step", "iteration", "iter", "epoch")
"""The names by which scripts count their progress, the finest first."""


class Row(Data, frozen=True):
    """One rank's report. Numbers start at 1, and after a restart go on from the checkpoint's."""

    attempt: int
    report: int
    time: float
    elapsed_s: float
    """Time spent in the user's code, which also goes on from the checkpoint's."""
    metrics: Metrics
    blocked_s: float = 0.0
    """Time spent inside this attempt's earlier calls of `report()`."""
    has_checkpoint: bool = False
    is_printed: bool = False
    """It was read from a script's output."""

    @property
    def trial_metrics(self) -> Metrics:
        """With the two counters that searchers, schedulers and `stop` may refer to."""
        return {"training_iteration": self.report, "time_total_s": self.elapsed_s, **self.metrics}
