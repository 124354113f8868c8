"""Refusing a request for resources that could never be placed."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from runward._core.pool.placement import MAX_PROCESSES, MAX_RANKS, gpus_needed
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._model.spec import Resources, TrainSpec
from runward._os.hardware import gpus
from runward._values.words import counted


def check_fits(
    what: str, need: Resources, spec: TrainSpec, available: Callable[[], list[str]] = gpus
) -> None:
    """Refuse what could never be placed. Cores can be shared, and GPUs can't."""
    if not spec.is_local:
        if need.workers > MAX_RANKS:
            raise UsageError(f"a group has {MAX_RANKS:,} workers at most, not {need.workers:,}")
        return
    if need.workers > MAX_PROCESSES:
        raise UsageError(f"one machine runs {MAX_PROCESSES} workers at most, not {need.workers}")
    if need.gpus:
        need = replace(need, workers=need.fewest or need.workers)
        found = len(available()[: spec.backend.get("gpus")])
        if gpus_needed(need) > found:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            where = "" if visible is None else f" in CUDA_VISIBLE_DEVICES={visible!r}"
            if _is_in_trial():
                raise UsageError(
                    f"{what} needs {counted(gpus_needed(need), 'GPU')}, but the trial that it is "
                    f"in has {found or 'none'}. Give the Tuner the trainer itself, or "
                    f'tune.with_resources(function, {{"gpu": {gpus_needed(need)}}})'
                )
            raise UsageError(
                f"{what} needs {counted(gpus_needed(need), 'GPU')}, "
                f"but this machine has {found or 'none'}{where}"
            )


def _is_in_trial() -> bool:
    from runward._worker.session import current

    try:
        return current("fit", or_validation=True, or_child=True).launch.run != ROOT
    except RuntimeError:
        return False
