"""Reporting from a Lightning trainer inside a trial's function."""

import os
from collections.abc import Mapping, Sequence
from functools import partialmethod
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import nearest, texts
from runward.train import Checkpoint, get_context, report
from runward.train.lightning._package import pl

__all__ = ["TuneReportCheckpointCallback"]

_EVENTS = [
    f"{stage}_{moment}"
    for stage in ("train", "validation", "test")
    for moment in ("start", "batch_start", "batch_end", "epoch_start", "epoch_end", "end")
] + ["fit_start", "fit_end"]


class TuneReportCheckpointCallback(pl.Callback):  # type: ignore[misc]
    """Reports the trainer's metrics, with a checkpoint, at each of the events `on`.

    Args:
        metrics: The names to report, or a dict from the reported names to Lightning's. By default,
            all that are logged.
        filename: The name of Lightning's file in the checkpoint.
        save_checkpoints: Whether there is a checkpoint.
        on: Lightning's hooks, without their "on_".
    """

    def __init__(
        self,
        metrics: str | Sequence[str] | Mapping[str, str] | None = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        is_named = metrics is None or isinstance(metrics, Mapping)
        self.metrics = metrics if is_named else {name: name for name in texts("metrics", metrics)}
        self.filename, self.save_checkpoints, self.on = filename, save_checkpoints, texts("on", on)
        for event in {*self.on} - {*_EVENTS}:
            raise UsageError(f"there is no event {event!r}: {nearest(event, _EVENTS)}")

    def _report(self, event: str, trainer: Any, *_: Any, **__: Any) -> None:
        if event not in self.on or trainer.sanity_checking:
            return
        logged, names = trainer.callback_metrics, self.metrics
        pairs = names.items() if isinstance(names, Mapping) else zip(logged, logged, strict=True)
        metrics = {ours: logged[theirs] for ours, theirs in pairs if theirs in logged}
        if metrics and self.save_checkpoints:
            folder = get_context().get_staging_dir()
            trainer.save_checkpoint(os.path.join(folder, self.filename))
            report(metrics, Checkpoint(folder))
        elif metrics:
            report(metrics)


for _event in _EVENTS:
    _hook = partialmethod(TuneReportCheckpointCallback._report, _event)
    setattr(TuneReportCheckpointCallback, f"on_{_event}", _hook)
