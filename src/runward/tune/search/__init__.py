"""Searchers choose the config of each trial. Optuna's is in `runward.tune.search.optuna`."""

from runward.tune.search.basic_variant import BasicVariantGenerator

__all__ = ["BasicVariantGenerator"]
