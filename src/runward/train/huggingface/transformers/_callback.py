"""Reporting the metrics and checkpoints of a Transformers `Trainer`."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from runward._store.checkpoint import Checkpoint
from runward.train._config import ValidationTaskConfig
from runward.train._frameworks import PreemptionWatch, check_start, checked_validation, is_carrier
from runward.train._worker import report
from runward.train.huggingface.transformers._prepare import join_group


class TrainReportCallback(TrainerCallback):
    """Reports each checkpoint that the `Trainer` saves, with the latest value of each metric.

    It also has one saved at the next step after a warning of preemption. The `Trainer`'s folder
    is moved out of `output_dir`, and is `CHECKPOINT_NAME` in the reported checkpoint.

    Args:
        validation: Have each checkpoint validated by the run's `validation_config`.
    """

    CHECKPOINT_NAME = "checkpoint"

    def __init__(self, *, validation: bool | ValidationTaskConfig = False) -> None:
        self.validation = checked_validation(validation)
        self._preemption = PreemptionWatch()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        join_group(args, "TrainReportCallback")
        check_start(state.global_step, self.validation, "train(resume_from_checkpoint=...)")
        if _reads_them_again(args) and not args.save_total_limit:
            args.save_total_limit = 1  # The best is spared too, and the run has the others.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._preemption.is_newly_warned():
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
        report(
            metrics | {"epoch": state.epoch, "step": state.global_step},
            self._wrap(saved, keep=_reads_them_again(args)) if is_carrier(saved) else None,
            delete_local_checkpoint_after_upload=True,
            validation=self.validation,
        )

    def _wrap(self, saved: Path, *, keep: bool) -> Checkpoint:
        """A folder for the run to take. It copies what a link in there leads to."""
        outer = saved.with_name(".runward-checkpoint")
        shutil.rmtree(outer, ignore_errors=True)  # A killed attempt may have left it.
        outer.mkdir()
        if keep:
            (outer / self.CHECKPOINT_NAME).symlink_to(saved)
        else:
            saved.rename(outer / self.CHECKPOINT_NAME)
        return Checkpoint(outer)


def _reads_them_again(args: Any) -> bool:
    return bool(args.load_best_model_at_end or args.push_to_hub)
