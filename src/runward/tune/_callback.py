"""Callbacks with Ray Tune's hooks."""

from functools import cached_property
from typing import Any

from runward._controller.callbacks import news as n
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._model.states import TERMINAL, State
from runward._values.metrics import thaw
from runward.train import Checkpoint
from runward.train._listeners import NewsCallback
from runward.tune.experiment import Trial

_STATUSES = {
    State.RUNNING: Trial.RUNNING,
    State.PAUSED: Trial.PAUSED,
    State.FINISHED: Trial.TERMINATED,
    State.ABORTED: Trial.TERMINATED,
    State.ERRORED: Trial.ERROR,
}
_STEERING = ("done", "should_checkpoint")


class Callback(NewsCallback):
    """Override any of these hooks, and give an instance to a sweep's `RunConfig(callbacks=[...])`.

    They are called as a `train.UserCallback`'s are: in order, on a thread of their own, and the
    sweep never waits for them. `iteration` counts what the callback has been told, and `trials`
    are those that it has heard of.
    """

    def setup(self, **info: Any) -> None:
        """A controller has taken the sweep on."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial's workers have started, or have started again."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """A trial has made a report."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """That report's checkpoint is committed. `on_trial_save` follows."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The same, with the checkpoint in `trial.checkpoint`."""

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial's workers have failed, and will be restarted."""

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has finished, or has been aborted."""

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        """A trial has failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """The sweep has ended."""

    @cached_property
    def _sweep(self) -> "_Sweep":
        return _Sweep(self)

    def _hear(self, news: n.News) -> None:
        try:
            self._sweep.hear(news)
        finally:
            if news.folder.run == ROOT and getattr(news.what, "status", None) in TERMINAL:
                del self._sweep


class _Sweep:
    """Follows the trials for one callback."""

    def __init__(self, callback: Callback) -> None:
        self._callback, self._iteration = callback, 0
        self._trials: dict[str, Trial] = {}

    def hear(self, news: n.News) -> None:
        self._iteration += 1
        if self._iteration == 1:
            self._callback.setup()
        if news.spec.kind != "sweep":
            self._hear_of_trial(news)
        if news.folder.run == ROOT and getattr(news.what, "status", None) in TERMINAL:
            self._callback.on_experiment_end(trials=[*self._trials.values()])

    def _hear_of_trial(self, news: n.News) -> None:
        callback, name, config = self._callback, news.folder.path.name, thaw(news.spec.config or {})
        trial = self._trials.setdefault(name, Trial(name, config, path=str(news.folder.path)))
        trial.config = config  # A clone has another.
        given: dict[str, Any] = {
            "iteration": self._iteration,
            "trials": [*self._trials.values()],
            "trial": trial,
        }
        match news.what:
            case n.Reported([row, *_], manifest):
                result = trial._result(thaw(row.trial_metrics))
                before = [result.get(key) for key in _STEERING]
                callback.on_trial_result(**given, result=result)
                if manifest:
                    trial.checkpoint = Checkpoint(news.folder.locate(manifest.location))
                    callback.on_checkpoint(**given, checkpoint=trial.checkpoint)
                    callback.on_trial_save(**given)
                if before != [result.get(key) for key in _STEERING]:
                    raise UsageError(
                        "a callback hears of a report after the trial has gone on, so it can't set "
                        "'done' or 'should_checkpoint': set that in the trial, or use a Stopper"
                    )
            case n.StatusChanged(status):
                trial.status = _STATUSES.get(status, Trial.PENDING)
                hook = {
                    State.RUNNING: callback.on_trial_start,
                    State.RESTARTING: callback.on_trial_recover,
                    State.FINISHED: callback.on_trial_complete,
                    State.ABORTED: callback.on_trial_complete,
                    State.ERRORED: callback.on_trial_error,
                }.get(status)
                if hook:
                    hook(**given)
