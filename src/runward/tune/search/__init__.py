"""Searchers choose the config of each trial. Optuna's is in `runward.tune.search.optuna`."""

from typing import TYPE_CHECKING

from runward._values.unsupported import unsupported_names
from runward.tune.search._custom import Searcher
from runward.tune.search._wrappers import ConcurrencyLimiter, Repeater
from runward.tune.search.basic_variant import BasicVariantGenerator

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Repeater", "Searcher"]

_OWN = "derive from Searcher"

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__, SearchAlgorithm=_OWN, SearchGenerator=_OWN, grid_search="use tune.grid_search"
    )
