"""Searchers choose the config of each trial. Optuna's is in `runward.tune.search.optuna`."""

from typing import TYPE_CHECKING

from runward._values.unsupported import unsupported_names
from runward.tune.search._limiter import ConcurrencyLimiter
from runward.tune.search.basic_variant import BasicVariantGenerator

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter"]

_OWN_SAMPLER = "write an Optuna sampler, and give it to OptunaSearch"

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__,
        Searcher=_OWN_SAMPLER,
        SearchAlgorithm=_OWN_SAMPLER,
        SearchGenerator=_OWN_SAMPLER,
        Repeater="repeat the work inside the trial, and report the mean",
        grid_search="use tune.grid_search",
    )
