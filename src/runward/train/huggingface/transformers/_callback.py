"""Reporting the metrics and checkpoints of a Transformers `Trainer`."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from runward._store.checkpoints.checkpoint import Checkpoint
from runward._worker.session import current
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
from runward.train._worker import report
from runward.train.huggingface.transformers._prepare import CHECKPOINT_NAME, join_group


class TrainReportCallback(TrainerCallback, Reporting):
    """Reports each checkpoint that the `Trainer` saves, with the metrics that were logged.

    It also has one saved at the next step after a warning of preemption. The `Trainer`'s folder
    is moved out of `output_dir`, and is `CHECKPOINT_NAME` in the reported checkpoint.

    Args:
        validation: Have each checkpoint validated by the run's `validation_config`.
    """

    CHECKPOINT_NAME = CHECKPOINT_NAME

    def __init__(self, *, validation: bool | ValidationTaskConfig = False) -> None:
        self.validation = checked_validation(validation)
        self._preemption = PreemptionWatch()
        self._reported_step = 0
        self._in_output_dir: set[Path] = set()
        """The run's checkpoints that are also in `output_dir`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        join_group(args, "TrainReportCallback")
        check_start(state.global_step, self.validation, "prepare_trainer()")
        settle_ddp(given["model"])
        self._reported_step, self._in_output_dir = state.global_step, set()
        if state.global_step and current("TrainReportCallback").launch.checkpoint:
            self._in_output_dir = {_folder(args, state)}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._preemption.is_newly_warned():
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved, keep = _folder(args, state), _rereads_checkpoints(args)
        metrics = self._metrics_of_this_step(state)
        carries = is_carrier(saved)
        report(
            metrics,
            self._wrap(saved, keep=keep) if carries else None,
            delete_local_checkpoint_after_upload=True,
            validation=self.validation,
        )
        self._in_output_dir.add(saved)
        if keep and carries:
            self._delete_copies(args, but={saved, *_best(state)})

    def _metrics_of_this_step(self, state: Any) -> dict[str, Any]:
        """An evaluation of earlier weights would misrank the checkpoint, so is reported apart."""
        step = state.global_step
        metrics: dict[str, Any] = {}
        earlier: dict[int, dict[str, Any]] = {}
        for entry in state.log_history:
            then = entry.get("step", step)
            if then == step or not any(name.startswith("eval_") for name in entry):
                metrics |= entry
            elif then > self._reported_step:
                earlier.setdefault(then, {}).update(entry)
        self._reported_step = step
        if earlier:
            report(earlier[max(earlier)])
        return metrics | {"epoch": state.epoch, "step": step}

    def _delete_copies(self, args: Any, but: set[Path]) -> None:
        """Delete reported checkpoints. `save_total_limit` would delete other folders too."""
        if not args.save_total_limit:
            for folder in self._in_output_dir - but:
                if folder.parent == Path(args.output_dir).absolute():
                    shutil.rmtree(folder, ignore_errors=True)
            self._in_output_dir &= but

    def _wrap(self, saved: Path, *, keep: bool) -> Checkpoint:
        """Put the saved folder, or a link to it, in a folder for `report()` to take."""
        outer = saved.with_name(".runward-checkpoint")
        shutil.rmtree(outer, ignore_errors=True)  # A killed attempt may have left it.
        outer.mkdir()
        if keep:
            (outer / self.CHECKPOINT_NAME).symlink_to(saved)
        else:
            saved.rename(outer / self.CHECKPOINT_NAME)
        return of_this_training(outer)


def _rereads_checkpoints(args: Any) -> bool:
    return bool(args.load_best_model_at_end or args.push_to_hub)


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()


def _best(state: Any) -> set[Path]:
    return {Path(best).absolute()} if (best := state.best_model_checkpoint) else set()
