"""A Hydra app as a trial's function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import hydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from omegaconf import open_dict

from runward._hydra.jobs import Job
from runward._model.errors import UsageError
from runward._store.code.frozen.hydra_folders import depends_on_time, set_folder
from runward._worker.session import current

RETURNED = "return_value"
"""The metric that a returned number is reported as. Those of a list are "return_value/0" and on."""

_DIR, _SUBDIR = "hydra.sweep.dir", "hydra.sweep.subdir"


@dataclass
class App:
    """All that composing and running a job needs, as the launcher had it."""

    function: Callable[..., Any]
    context: Any
    config: Any
    singletons: Any
    """Hydra's, among them the structured configs that the app has registered."""
    has_own_folders: bool
    """The config's folders are the same at every start, so they are used as they are."""
    version: str = field(default_factory=lambda: hydra.__version__)

    def __post_init__(self) -> None:
        self.__wrapped__ = self.function  # The experiment is the user's function, and not this.

    def __call__(self, job: Job) -> Any:
        if self.version.split(".")[:2] != hydra.__version__.split(".")[:2]:
            raise UsageError(
                f"the sweep was launched with Hydra {self.version}, and its jobs have "
                f"{hydra.__version__}. Install the same version for both"
            )
        Singleton.set_state(self.singletons)
        setup_globals()
        session = current("a Hydra job")
        config = self.compose(job.overrides, job.number, str(session.folder.outputs))
        returned = run_job(
            task_function=self.function,
            config=config,
            job_dir_key=_DIR,
            job_subdir_key=_SUBDIR,
            hydra_context=self.context,
        )
        value = returned._return_value  # The property would print a line of its own.
        if returned.status is not JobStatus.COMPLETED:
            raise value
        if scores := _scores(value):
            session.report(scores, None, None)
        return value

    def compose(self, overrides: Sequence[str], number: int, outputs: str) -> Any:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        if not self.has_own_folders:
            set_folder(config, _DIR, outputs)
            set_folder(config, _SUBDIR, "")
        return config


def has_own_folders(config: Any) -> bool:
    return not any(depends_on_time(config, key) for key in (_DIR, _SUBDIR))


def _scores(value: Any) -> dict[str, Any]:
    """A returned dict is reported as any trial's is."""
    value = value.tolist() if math.prod(getattr(value, "shape", [99])) < 99 else value
    if isinstance(value, Real):
        return {RETURNED: value}
    if isinstance(value, Sequence) and 0 < len(value) < 99:
        numbers = [each.item() if getattr(each, "ndim", 1) == 0 else each for each in value]
        if all(isinstance(each, Real) for each in numbers):
            return {RETURNED: dict(enumerate(numbers))}
    return {}
