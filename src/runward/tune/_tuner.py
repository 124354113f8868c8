"""The tuner."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal

from runward._core.children.search import Config
from runward._core.opening import Errored
from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.states import State
from runward._store.code.pickles import Code
from runward._store.finding import find_run
from runward._store.folder import Folder, StrPath
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values.arguments import instance, mapping
from runward._values.unsupported import unsupported
from runward.runs import Run
from runward.runs._grid import ResultGrid
from runward.runs._reading import read_afresh
from runward.runs._result import error_of
from runward.train import DataParallelTrainer, RunConfig
from runward.train._backends import run_folder
from runward.train._listeners import check_detachable, listeners
from runward.tune._config import TuneConfig
from runward.tune._planning import planned_sweep
from runward.tune._restoring import revised
from runward.tune._trainables import Runnable, shared_training


@unsupported()
class Tuner:
    """Runs a sweep, in which each trial is a full run.

    Args:
        trainable: A function of the trial's config, a `Trainable` class, a `Command` or a trainer.
            A dict that the function returns is its last report.
        param_space: The config, with search spaces in it. For a trainer it may have the keys
            "train_loop_config" and "scaling_config".
        tune_config: What the sweep looks for, and how.
        run_config: For the sweep and its trials. What it leaves out comes from the trainer's.
    """

    def __init__(
        self,
        trainable: Runnable,
        *,
        param_space: Config | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        self._space = mapping("param_space", {} if param_space is None else param_space)
        self._config = instance("tune_config", tune_config or TuneConfig(), TuneConfig)
        self._run_config = _combined(trainable, run_config)
        self._trainable = trainable
        shared_training(trainable, self._space)  # A wrong trainable is refused at once.
        self._restored: Callable[[], tuple[Intent, list[Code]]] | None = None
        self._folder: Folder | None = None
        self._unfinished: Folder | None = None

    @classmethod
    def can_restore(cls, path: StrPath, storage_filesystem: None = None) -> bool:
        """Whether there is a sweep in this folder."""
        _refuse_filesystem("can_restore", storage_filesystem)
        try:
            return Snapshot.read(find_run(path, storage_path=".")).kind == "sweep"
        except RunNotFoundError:
            return False

    @classmethod
    def restore(
        cls,
        path: StrPath,
        trainable: Runnable | None = None,
        resume_unfinished: Literal[True] = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Config | None = None,
        storage_filesystem: None = None,
    ) -> "Tuner":
        """A tuner whose `fit()` carries on the sweep in this folder, with its own settings.

        Finished trials are not run again, and interrupted ones go on from their checkpoints.

        Args:
            path: The sweep's folder.
            trainable: Replaces the stored code, which may have had a bug.
            resume_unfinished: Only True is supported.
            resume_errored: Have ERRORED trials go on from their last checkpoints.
            restart_errored: Have them start over.
            param_space: The stored one, or that with grid values added.
            storage_filesystem: Not supported.
        """
        _refuse_filesystem("restore", storage_filesystem)
        folder = find_run(path, storage_path=".")
        if Snapshot.read(folder).kind != "sweep":
            raise UsageError(f"{path} is not a sweep: call its trainer's fit() again")
        if folder.mirror:
            raise UsageError(f"{folder.name} is on another host: call fit() again, or Run.resume()")
        if not resume_unfinished:
            raise UsageError("unfinished trials always go on; to read the rest, use get_results()")
        if resume_errored and restart_errored:
            raise UsageError("give resume_errored or restart_errored, not both")
        errored: Errored = "resume" if resume_errored else "restart" if restart_errored else "keep"
        tuner = cls.__new__(cls)
        tuner._restored = partial(revised, folder, trainable, param_space, errored)
        tuner._folder, tuner._run_config = folder, RunConfig()
        return tuner

    def fit(self) -> ResultGrid:
        """Run the sweep, and return its results even if trials have failed.

        If a sweep of this name exists, it is carried on with this code, ERRORED trials included.
        So is one that was aborted under this tuner.

        Raises:
            TrainingFailedError: If the sweep is aborted from elsewhere, or its search fails.
            KeyboardInterrupt: After Ctrl-C, once everything has been stopped.
        """
        from runward._controller.main import run_controller

        ending = run_controller(*self._prepare(), listeners(self._run_config))
        self._folder, run = ending.snapshot.folder, ending.snapshot.run
        if run.state is not State.ABORTED:
            self._unfinished = None
        if ending.interrupted:
            raise KeyboardInterrupt
        if (run.state is State.ABORTED or run.fatal) and (error := error_of(ending.snapshot)):
            raise error
        return ResultGrid(ending.snapshot, unpickle=True)

    def start(self) -> Run:
        """Like `fit`, with the controller in the background, where it outlives this process."""
        from runward._controller.main import detach

        check_detachable(self._run_config)
        intent, files = self._prepare()
        detach(intent, files)
        self._folder, self._unfinished = intent.folder, None
        return Run(intent.folder)

    def get_results(self) -> ResultGrid:
        """The results so far of a sweep that was fitted, started or restored."""
        if self._folder is None:
            raise RunwardError("there are no results yet: call fit(), or use Tuner.restore(path)")
        return ResultGrid(read_afresh(self._folder), unpickle=True)

    def _prepare(self) -> tuple[Intent, list[Code]]:
        if self._restored is not None:
            return self._restored()
        config, run_config = self._config, self._run_config
        folder = self._unfinished or run_folder(
            run_config.name, run_config.storage_path, "sweep", run_config.backend
        )
        self._unfinished = folder
        return planned_sweep(self._trainable, self._space, config, run_config, folder)


def _refuse_filesystem(method: str, filesystem: object) -> None:
    if filesystem is not None:
        raise UsageError(f"{method} has no argument 'storage_filesystem': give a local folder")


def _combined(trainable: Runnable, own: RunConfig | None) -> RunConfig:
    given = vars(instance("run_config", own or RunConfig(), RunConfig))
    base = trainable._run_config if isinstance(trainable, DataParallelTrainer) else RunConfig()
    return dataclasses.replace(
        base,
        **{key: value for key, value in given.items() if value != getattr(RunConfig, key)},
    )
