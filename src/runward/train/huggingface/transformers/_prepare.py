"""Fitting a Transformers `Trainer` to the worker that it runs in."""

import os
from typing import Any, TypeVar

from transformers import PrinterCallback, ProgressCallback

from runward._model.errors import UsageError
from runward._worker.session import current
from runward.train._frameworks import resuming
from runward.train._worker import get_context

Trainer = TypeVar("Trainer", bound=Any)

CHECKPOINT_NAME = "checkpoint"


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Check that the workers will train as one group, and return the same `Trainer`.

    Its `train()` then goes on from the run's checkpoint, unless told what to resume from. It prints
    its logs in place of a progress bar. A sweep's trial gets its own folder inside `output_dir`.
    """
    if not hasattr(trainer, "callback_handler"):
        kind = type(trainer).__name__
        raise UsageError(f"prepare_trainer() takes a transformers.Trainer, not {kind}")
    join_group(trainer.args, "prepare_trainer()")
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(PrinterCallback)
    trainer.train = resuming(
        trainer.train,
        "resume_from_checkpoint",
        CHECKPOINT_NAME,
        lambda: trainer.callback_handler.callbacks,
    )
    return trainer


def join_group(args: Any, caller: str) -> None:
    size = current(caller).size
    if args.world_size != size:
        raise UsageError(
            f"each of the {size} workers would train alone. Create the TrainingArguments inside "
            "the training function, and without GPUs give them use_cpu=True"
        )
    if getattr(args, "enable_jit_checkpoint", False):
        raise UsageError(
            "enable_jit_checkpoint ends training at SIGTERM, so the run would pass for finished. "
            "Leave it out: TrainReportCallback saves at a warning of preemption"
        )
    context = get_context()
    trial = context.get_trial_name()
    if trial not in (context.get_experiment_name(), os.path.basename(args.output_dir)):
        args.output_dir = os.path.join(args.output_dir, trial)
