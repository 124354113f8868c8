"""Sweeps, under the names of Ray Tune. `docs/from-ray.md` lists the differences."""

from typing import TYPE_CHECKING

from runward._values.unsupported import unsupported_names
from runward.runs._grid import ResultGrid
from runward.train import (
    Checkpoint,
    CheckpointConfig,
    FailureConfig,
    Result,
    RunConfig,
    get_checkpoint,
    get_context,
    report,
)
from runward.train._stopping import Stopper
from runward.tune._space.functions import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from runward.tune._trainables import with_parameters, with_resources
from runward.tune._tuner import TuneConfig, Tuner

from . import schedulers as schedulers
from . import search as search

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "TuneConfig",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "report",
    "sample_from",
    "uniform",
    "with_parameters",
    "with_resources",
]

_TUNER = "use Tuner(trainable, param_space=...).fit(), and the ResultGrid that it returns"
_FUNCTION = "give the Tuner a function that calls report(), or a trainer"
_ONE_DISPLAY = "fit() draws a table of its own; for more, use `runward dashboard`"

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__,
        run=_TUNER,
        run_experiments=_TUNER,
        Experiment=_TUNER,
        ExperimentAnalysis=_TUNER,
        Trainable=_FUNCTION,
        register_trainable=_FUNCTION,
        register_env="make the environment inside the trial's function",
        CLIReporter=_ONE_DISPLAY,
        JupyterNotebookReporter=_ONE_DISPLAY,
        ProgressReporter=_ONE_DISPLAY,
        Callback="derive from train.UserCallback, whose run_context.trial names the trial",
        PlacementGroupFactory="give with_resources a dict, or give the Tuner a trainer",
        ResumeConfig="give Tuner.restore resume_errored or restart_errored",
        SyncConfig="there is nothing to sync, as trials write to the sweep's folder",
        TuneContext="get_context() works, but its type isn't exported: leave the annotation out",
        TuneError="catch train.TrainingFailedError",
        stopper="give stop a dict, or derive from tune.Stopper",
        create_scheduler="make one of the classes in tune.schedulers",
        create_searcher="make a BasicVariantGenerator or an OptunaSearch",
    )
