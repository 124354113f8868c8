"""Reporting Lightning's metrics and checkpoints."""

from pathlib import Path
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import whole
from runward.train._config import ValidationTaskConfig
from runward.train._frameworks import (
    PreemptionWatch,
    Reporting,
    check_start,
    checked_validation,
    is_carrier,
    of_this_training,
    settle_ddp,
)
from runward.train._worker import CheckpointUploadMode, get_context, report
from runward.train.collective import all_gather, broadcast_from_rank_zero
from runward.train.lightning import _resuming as resuming
from runward.train.lightning._package import pl
from runward.train.lightning._prepare import CHECKPOINT_NAME, join_group


class TrainReportCallback(pl.Callback, Reporting):
    """Reports the logged metrics, `epoch` and `step`, with a checkpoint.

    It does so at the end of an epoch, and at the next step after a warning of preemption.
    In the checkpoint's folder, Lightning's file is `CHECKPOINT_NAME`.

    Args:
        checkpoint_upload_mode: With ASYNC, training doesn't wait for the commit.
        validation: Have each checkpoint validated by the run's `validation_config`.
        checkpoint_frequency: Report after every so many epochs, and after the last.
    """

    CHECKPOINT_NAME = CHECKPOINT_NAME

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool | ValidationTaskConfig = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        self.checkpoint_upload_mode = CheckpointUploadMode(checkpoint_upload_mode or "SYNC")
        self.validation = checked_validation(validation)
        self.checkpoint_frequency = whole("checkpoint_frequency", checkpoint_frequency, 1)
        self._preemption = PreemptionWatch()
        self._is_due = False
        self._step = 0
        self._random_states: list[resuming.RandomState] = []
        self._before_validation: dict[str, Any] = {}
        self._validated: set[str] = set()
        """The names of the metrics that Lightning's validation has logged."""
        self._validated_at: dict[str, int] = {}
        """The epoch and step of the last validation, until that is reported."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        join_group(trainer, "TrainReportCallback")
        if isinstance(trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
            raise UsageError(
                "with AsyncCheckpointIO, a checkpoint would be committed before it is written: "
                "use TrainReportCallback(CheckpointUploadMode.ASYNC) in its place"
            )
        self._epoch_replay = resuming.EpochReplay(trainer)
        if not any(getattr(other, "_reporter", None) is self for other in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, _LateHooks(self)]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step = trainer.global_step
        check_start(self._step, self.validation, "prepare_trainer()")
        settle_ddp(pl_module)
        states, self._random_states = self._random_states, []
        if not states:
            return
        own = states[trainer.global_rank] if len(states) == trainer.world_size else None
        if resuming.is_between_epochs(trainer.fit_loop):
            resuming.close_epoch(trainer.fit_loop)
        else:
            self._epoch_replay.skip_done_batches(own or {})
        resuming.set_random_state(trainer, own)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            before, after = self._before_validation, trainer.callback_metrics
            self._validated |= {name for name in after if after[name] is not before.get(name)}
            self._validated_at = _position(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if has_stepped and self._preemption.is_newly_warned():
            self._is_due = True

    def state_dict(self) -> dict[str, Any]:
        return {"random_states": self._random_states} if self._random_states else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._random_states = state_dict["random_states"]

    def _end_epoch(self, trainer: Any) -> None:
        resuming.step_plateau_schedules(trainer.fit_loop)
        epochs = trainer.current_epoch + 1
        is_last = epochs == trainer.max_epochs or trainer.global_step == trainer.max_steps
        self._is_due |= epochs % self.checkpoint_frequency == 0 or is_last or trainer.should_stop
        self._report_if_due(trainer)

    def _report_if_due(self, trainer: Any) -> None:
        if not self._is_due:
            return
        self._is_due = False
        metrics = self._metrics_of_this_step(trainer)
        # Strategies that save in shards write to rank 0's path, whatever the others give.
        context = get_context()
        own = context.get_staging_dir() if context.get_world_rank() == 0 else ""
        folder = Path(broadcast_from_rank_zero(own))
        self._random_states = all_gather(
            resuming.get_random_state(trainer) | self._epoch_replay.states
        )
        trainer.save_checkpoint(folder / self.CHECKPOINT_NAME, weights_only=False)
        self._random_states = []  # They would be stale in another callback's checkpoints.
        report(
            metrics,
            of_this_training(folder) if is_carrier(folder) else None,
            checkpoint_upload_mode=self.checkpoint_upload_mode,
            delete_local_checkpoint_after_upload=True,
            validation=self.validation,
        )

    def _metrics_of_this_step(self, trainer: Any) -> dict[str, Any]:
        """A validation of earlier weights would misrank the checkpoint, so it is reported apart."""
        logged, now = dict(trainer.callback_metrics), _position(trainer)
        then, self._validated_at = self._validated_at, {}
        if then == now:
            return logged | now
        earlier = {name: logged.pop(name) for name in self._validated & logged.keys()}
        if then:
            report(earlier | then)
        return logged | now


def _position(trainer: Any) -> dict[str, int]:
    return {"epoch": trainer.current_epoch, "step": trainer.global_step}


class _LateHooks(pl.callbacks.Checkpoint):
    """Makes `TrainReportCallback` report after the module's own hooks and `EarlyStopping`.

    Only a `Checkpoint` is called that late at an epoch's end. The callback itself can't be one:
    `Trainer(enable_checkpointing=False)` would refuse it.
    """

    def __init__(self, reporter: TrainReportCallback) -> None:
        self._reporter = reporter

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if not trainer.is_last_batch:  # The epoch's end is near, and a better place to resume.
            self._reporter._report_if_due(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._reporter._end_epoch(trainer)
