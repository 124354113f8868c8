"""Schedulers stop, pause and clone trials by their results."""

from typing import TYPE_CHECKING

from runward._values.unsupported import unsupported_names
from runward.tune.schedulers._custom import FIFOScheduler, TrialScheduler
from runward.tune.schedulers._hyperband import HyperBandScheduler
from runward.tune.schedulers._population import PopulationBasedTraining
from runward.tune.schedulers._stopping import ASHAScheduler, MedianStoppingRule

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "TrialScheduler",
]

AsyncHyperBandScheduler = ASHAScheduler

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__,
        HyperBandForBOHB="use HyperBandScheduler with an OptunaSearch",
        PopulationBasedTrainingReplay="follow the configs of Result.lineage in a run of your own",
        ResourceChangingScheduler="give with_resources a function of the trial's config",
    )
