"""Sweeps, under the names of Ray Tune. `docs/reference/from-ray.md` lists the differences."""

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
from runward.tune._callback import Callback
from runward.tune._class_api import Trainable
from runward.tune._command import Command
from runward.tune._config import TuneConfig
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
from runward.tune._tuner import Tuner

from . import schedulers as schedulers
from . import search as search
from . import stopper as stopper

__all__ = [
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "Command",
    "FailureConfig",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "Trainable",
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
_ONE_DISPLAY = "fit() draws a table of its own; for more, use `runward dashboard`"

if not TYPE_CHECKING:
    __getattr__ = unsupported_names(
        __name__,
        run=_TUNER,
        run_experiments=_TUNER,
        Experiment=_TUNER,
        ExperimentAnalysis=_TUNER,
        register_trainable="give the Tuner the function or the class itself",
        register_env="make the environment inside the trial's function",
        CLIReporter=_ONE_DISPLAY,
        JupyterNotebookReporter=_ONE_DISPLAY,
        ProgressReporter=_ONE_DISPLAY,
        PlacementGroupFactory="give with_resources a dict, or give the Tuner a trainer",
        ResumeConfig="give Tuner.restore resume_errored or restart_errored",
        SyncConfig="there is nothing to sync, as trials write to the sweep's folder",
        TuneContext="get_context() works, but its type isn't exported: leave the annotation out",
        TuneError="catch train.TrainingFailedError",
        create_scheduler="make one of the classes in tune.schedulers",
        create_searcher="make a BasicVariantGenerator or an OptunaSearch",
    )
