"""The base class of callbacks that write each trial's results somewhere."""

from typing import Any

from runward.tune._callback import Callback
from runward.tune.experiment import Trial

__all__ = ["LoggerCallback"]


class LoggerCallback(Callback):
    """A `Callback` whose hooks are about one trial each."""

    def log_trial_start(self, trial: Trial) -> None:
        """A trial's workers have started, or have started again."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """A trial has made a report."""

    def log_trial_save(self, trial: Trial) -> None:
        """A trial's checkpoint is committed."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """A trial has ended."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_start(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=True)
