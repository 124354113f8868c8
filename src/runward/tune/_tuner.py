"""The tuner."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Literal

from msgspec.structs import replace

from runward._core.children.search import Config, Plan, Searcher, TrialScheduler
from runward._core.experiment import SEED
from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.spec import Objective, SweepSpec
from runward._model.states import State
from runward._store.code.pickles import Code
from runward._store.finding import find_run
from runward._store.folder import Folder, StrPath, folder_for
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values.arguments import amount, instance, mapping, one_of, optional, provided, whole
from runward._values.unsupported import unsupported
from runward.runs import Run
from runward.runs._grid import ResultGrid
from runward.runs._result import error_of
from runward.train import DataParallelTrainer, RunConfig
from runward.train._listeners import check_detachable, listeners
from runward.train._shipping import ship
from runward.train._specs import build, intent_of
from runward.tune._restoring import Errored, revised, with_plan, with_space
from runward.tune._trainables import Trainable, shared_training
from runward.tune.search import BasicVariantGenerator
from runward.tune.search._limiter import ConcurrencyLimiter, unwrapped

_NUMBERED = "trials are numbered; see their configs with `runward status` or get_dataframe()"


@unsupported(
    reuse_actors="every trial is forked afresh, in milliseconds, so leave it out",
    trial_name_creator=_NUMBERED,
    trial_dirname_creator=_NUMBERED,
    chdir_to_trial_dir="trials run in the caller's directory; see get_context().get_trial_dir()",
)
@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    """What a sweep looks for, and how.

    Args:
        metric: What trials are ranked on: a reported metric, or one that validation produces.
        mode: Whether "max" or "min" is better.
        search_alg: By default, the grid and random search of `BasicVariantGenerator`.
        scheduler: Stops unpromising trials early.
        num_samples: How many trials, or how often the grid is repeated. -1 is no limit.
        max_concurrent_trials: By default, as many as the machine's cores and GPUs can take.
        time_budget_s: After this long, trials are stopped early and no more are started.
        seed: Makes the search repeatable.
        give_up_after: End the sweep if its first so many trials all fail alike. None never does.
    """

    metric: str | None = None
    mode: Literal["max", "min"] | None = None
    search_alg: Searcher | ConcurrencyLimiter | None = None
    scheduler: TrialScheduler | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    seed: int | None = None
    give_up_after: int | None = 20

    def __post_init__(self) -> None:
        one_of("mode", self.mode, "max", "min", None)
        if (self.metric is None) != (self.mode is None):
            raise UsageError('give both metric and mode, as in metric="loss", mode="min"')
        optional(instance, "metric", self.metric, str)
        if not isinstance(self.search_alg, ConcurrencyLimiter | None):
            provided("search_alg", self.search_alg, "_recall", "runward.tune.search")
        optional(provided, "scheduler", self.scheduler, "_judge", "runward.tune.schedulers")
        if self.num_samples != -1:
            whole("num_samples", self.num_samples, 1)
        optional(whole, "max_concurrent_trials", self.max_concurrent_trials, 1)
        optional(whole, "give_up_after", self.give_up_after, 1)
        optional(whole, "seed", self.seed, 0, 2**63 - 1)
        _budget_s(self)


def _budget_s(config: TuneConfig) -> float | None:
    budget = config.time_budget_s
    seconds = budget.total_seconds() if isinstance(budget, timedelta) else budget
    return optional(amount, "time_budget_s", seconds)


@unsupported()
class Tuner:
    """Runs a sweep, in which each trial is a full run.

    Args:
        trainable: A function of the trial's config, or a trainer. A dict that the function
            returns is its last report.
        param_space: The config, with search spaces in it. For a trainer it may have the keys
            "train_loop_config" and "scaling_config".
        tune_config: What the sweep looks for, and how.
        run_config: For the sweep and its trials. What it leaves out comes from the trainer's.
    """

    def __init__(
        self,
        trainable: Trainable,
        *,
        param_space: Config | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        self._space = mapping("param_space", {} if param_space is None else param_space)
        self._config = instance("tune_config", tune_config or TuneConfig(), TuneConfig)
        self._run_config = _combined(trainable, run_config)
        self._training, self._resources_for = shared_training(trainable, self._space)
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
        trainable: Trainable | None = None,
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
        return ResultGrid(Snapshot.read(self._folder), unpickle=True)

    def _prepare(self) -> tuple[Intent, list[Code]]:
        if self._restored is not None:
            return self._restored()
        config, run_config = self._config, self._run_config
        limit = optional(whole, "max_concurrent_trials", config.max_concurrent_trials, 1)
        chosen, limit = unwrapped(config.search_alg, limit)
        searcher, scheduler = chosen or BasicVariantGenerator(), config.scheduler
        objective = searcher._own_objective
        if config.metric and config.mode:
            objective = Objective(config.metric, config.mode)
        ranked_on = scheduler._plan(objective) if scheduler else None
        objective = objective or ranked_on
        planned = searcher._plan(self._space, int(config.num_samples), objective)
        plan = Plan(searcher, scheduler if ranked_on else None, self._resources_for)
        folder = self._unfinished or folder_for(run_config.name, run_config.storage_path, "sweep")
        self._unfinished = folder
        trial, files = build(self._training, run_config, folder)
        seed = {} if config.seed is None else {SEED: str(config.seed)}
        spec = SweepSpec(
            trial=replace(
                trial,
                experiment=trial.experiment | seed,
                judged=trial.judged or ranked_on is not None,
                retention=replace(trial.retention, ranked_on=objective),
            ),
            code="",
            num_samples=int(config.num_samples),
            planned=planned,
            seed=int.from_bytes(os.urandom(4)) if config.seed is None else int(config.seed),
            objective=objective,
            max_concurrent=limit,
            time_budget_s=_budget_s(config),
            fail_fast=bool(run_config.failure_config and run_config.failure_config.fail_fast),
            give_up_after=optional(whole, "give_up_after", config.give_up_after, 1),
        )
        intent = replace(intent_of(folder, spec, run_config), errored="resume")
        intent = with_space(intent, plan, self._space)
        plan_code = ship(plan, {"param_space": self._space, "search_alg": searcher})
        return with_plan(intent, plan_code), [*files, plan_code]


def _refuse_filesystem(method: str, filesystem: object) -> None:
    if filesystem is not None:
        raise UsageError(f"{method} has no argument 'storage_filesystem': give a local folder")


def _combined(trainable: Trainable, own: RunConfig | None) -> RunConfig:
    given = vars(instance("run_config", own or RunConfig(), RunConfig))
    base = trainable._run_config if isinstance(trainable, DataParallelTrainer) else RunConfig()
    return dataclasses.replace(
        base,
        **{key: value for key, value in given.items() if value is not None and value is not False},
    )
