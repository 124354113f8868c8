"""From a tuner's settings to a sweep's spec, and the code files that it names."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from runward._core.children.search import Config, Plan, SchedulingRule, SearchRule
from runward._core.experiment import Experiment, Part
from runward._model.errors import UsageError
from runward._model.spec import Objective, Printout, Script, SweepSpec, TrainSpec
from runward._store.code.pickles import Code
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._values.arguments import optional, whole
from runward.runs._elsewhere import see_earlier
from runward.train import RunConfig
from runward.train._shipping import ship
from runward.train._specs import build, intent_of
from runward.train._stopping import Stopper
from runward.tune._base import objectives_of
from runward.tune._command import Command, parameters_of
from runward.tune._config import TuneConfig, budget_s
from runward.tune._naming import TrialNamer
from runward.tune._restoring import with_plan, with_space
from runward.tune._trainables import Runnable, name_of, shared_training
from runward.tune.schedulers import FIFOScheduler, TrialScheduler
from runward.tune.schedulers._custom import CustomScheduling
from runward.tune.search import BasicVariantGenerator
from runward.tune.search._wrappers import unwrapped

_COUNTERS = ("training_iteration", "time_total_s")


def planned_sweep(
    trainable: Runnable,
    space: Config,
    config: TuneConfig,
    run_config: RunConfig,
    folder: Folder,
    started_by: Literal["python", "sweep", "hydra"] = "python",
    preload: Sequence[str] = (),
) -> tuple[Intent, list[Code]]:
    training, resources_for = shared_training(trainable, space)
    limit = optional(whole, "max_concurrent_trials", config.max_concurrent_trials, 1)
    searcher, limit = unwrapped(config.search_alg or BasicVariantGenerator(), limit)
    scheduler, samples = _scheduling(config.scheduler), int(config.num_samples)
    objectives = objectives_of(config.metric, config.mode) or searcher._own_objectives
    ranked_on = _plan_scheduler(scheduler, objectives, samples)
    objectives = objectives or ((ranked_on,) if ranked_on else ())
    planned = searcher._plan(space, samples, objectives)
    if isinstance(trainable, Command) and isinstance(training.function, Script):
        _check_parameters(trainable, space, searcher, scheduler)
        printout = trainable._printout(_needed([*objectives, ranked_on], run_config))
        training = replace(training, function=replace(training.function, printout=printout))
    creators = tuple(filter(None, (config.trial_name_creator, config.trial_dirname_creator)))
    namer = TrialNamer(creators, name_of(training)) if creators else None
    plan = Plan(searcher, scheduler, resources_for, namer)
    trial, files = build(training, run_config, folder)
    stop_s = run_config.stop._budget_s if isinstance(run_config.stop, Stopper) else None
    spec = SweepSpec(
        trial=replace(
            trial,
            experiment=trial.experiment | _of_search(config, scheduler, trial),
            started_by=started_by,
            preload=(*trial.preload, *preload),
            judged=trial.judged or scheduler is not None or searcher._wants_reports,
            takes_turns=scheduler is not None and scheduler._takes_turns,
            retention=replace(trial.retention, ranked_on=next(iter(objectives), None)),
        ),
        code="",
        num_samples=samples,
        planned=planned,
        seed=int.from_bytes(os.urandom(4)) if config.seed is None else int(config.seed),
        objective=objectives[0] if len(objectives) == 1 else None,
        trade_offs=objectives if objectives[1:] else (),
        repeat=searcher._repeat,
        max_concurrent=limit,
        time_budget_s=min(filter(None, (budget_s(config), stop_s)), default=None),
        fail_fast=bool(run_config.failure_config and run_config.failure_config.fail_fast),
        give_up_after=optional(whole, "give_up_after", config.give_up_after, 1),
    )
    see_earlier(folder, trial.backend)
    intent = with_space(replace(intent_of(folder, spec, run_config), errored="resume"), plan, space)
    parts = {"param_space": space, "search_alg": config.search_alg, "scheduler": config.scheduler}
    plan_code = ship(plan, parts)
    return with_plan(intent, plan_code), [*files, plan_code]


def _of_search(
    config: TuneConfig, scheduler: SchedulingRule | None, trial: TrainSpec
) -> Experiment:
    """The settings whose change would put unlike scores into one ranking."""
    printout = trial.task.printout if isinstance(trial.task, Script) else None
    read = printout if printout and printout.is_read else Printout(())
    settings = {
        "seed": config.seed,
        "max_t": scheduler._length if scheduler else None,
        "metric": ", ".join(read.metrics) or None,
        "metric-regex": read.pattern,
    }
    return {
        Part.SEARCH.key(key): str(value) for key, value in settings.items() if value is not None
    }


def _scheduling(given: TrialScheduler | SchedulingRule | None) -> SchedulingRule | None:
    if type(given) is FIFOScheduler:
        return None
    return CustomScheduling(given) if isinstance(given, TrialScheduler) else given


def _plan_scheduler(
    scheduler: SchedulingRule | None, objectives: Sequence[Objective], samples: int
) -> Objective | None:
    """Returns what the scheduler ranks on. With several objectives, it must have its own."""
    objective = objectives[0] if len(objectives) == 1 else None
    if scheduler and objectives[1:] and not scheduler._has_own_objective:
        name, (metric, mode) = type(scheduler).__name__, (objectives[0].metric, objectives[0].mode)
        raise UsageError(
            f"{name} ranks on one metric, and the sweep has several: give it its own, as in "
            f"{name}(metric={metric!r}, mode={mode!r})"
        )
    return scheduler._plan(objective, None if samples == -1 else samples) if scheduler else None


def _check_parameters(
    command: Command, space: Config, searcher: SearchRule, scheduler: SchedulingRule | None
) -> None:
    own = searcher._parameters
    spaces = (space, own or {}, scheduler._parameters if scheduler else {})
    names = dict.fromkeys(name for each in spaces for name in parameters_of(each))
    command._check(list(names), are_all=own is not None)


def _needed(objectives: Sequence[Objective | None], run_config: RunConfig) -> list[str]:
    """The metrics that are looked for in a script's output."""
    goals = run_config.stop if isinstance(run_config.stop, Mapping) else ()
    names = (*(objective.metric for objective in objectives if objective), *goals)
    return [name for name in dict.fromkeys(names) if name not in (*_COUNTERS, "epoch")]
