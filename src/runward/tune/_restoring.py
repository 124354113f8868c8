"""Resuming a sweep with other code, or another space, than it was started with."""

import random
from typing import Any

from msgspec.structs import replace

from runward._core.children.search import Config, Plan
from runward._core.experiment import SEED, Allowed, Part, differences
from runward._core.opening import Errored
from runward._core.tree import Runs
from runward._model.spec import Script, SweepSpec, TrialSpec
from runward._model.states import State
from runward._store.code import pickles
from runward._store.code.pickles import Code
from runward._store.code.pickling import dumps, loads
from runward._store.folder import Folder, is_run
from runward._store.format_1.experiments import comparable
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values.configs import merged
from runward._values.metrics import view
from runward.train._shipping import ship
from runward.train._specs import build_code
from runward.tune._space.containers import contents, is_section, rebuild
from runward.tune._space.description import of_space
from runward.tune._space.domains import Subspace, parse_space, pick
from runward.tune._trainables import Runnable, shared_training

_SPACE, _SEARCH = Part.SPACE.key(""), Part.SEARCH.key("")


def revised(
    folder: Folder, trainable: Runnable | None, space: Config | None, errored: Errored
) -> tuple[Intent, list[Code]]:
    """The stored spec with new code or a new space."""
    spec = Snapshot.read(folder).run.spec
    assert isinstance(spec, SweepSpec)
    intent = Intent(str(folder.root), spec, errored, allowed=("function",))
    if trainable is None and space is None:
        return intent, []
    plan: Plan = pickles.load(folder, spec.code)
    files: list[Code] = []
    stored = spec.trial.experiment
    if trainable is not None:
        training, resources_for = shared_training(trainable, space or {})
        if isinstance(new := training.function, Script) and isinstance(
            old := spec.trial.task, Script
        ):
            training = replace(training, function=replace(new, printout=old.printout))
        trial, files = build_code(training, spec.trial, snapshot=bool(spec.trial.origin.source))
        # A sweep with no recorded experiment gets one only when its space is given too.
        of_search = {key: text for key, text in stored.items() if key.startswith((_SPACE, _SEARCH))}
        experiment = trial.experiment | of_search if stored or space is not None else {}
        spec = replace(spec, trial=replace(trial, experiment=experiment))
        plan = replace(plan, resources_for=resources_for)
    if space is not None:
        spec = replace(spec, planned=plan.searcher._plan(space, spec.num_samples, spec.objectives))
    intent = replace(intent, spec=spec)
    if space is not None:
        intent = with_space(intent, plan, space)
    files.append(ship(plan, {"param_space": space}))
    return with_plan(intent, files[-1]), files


def with_plan(intent: Intent, plan: Code) -> Intent:
    assert isinstance(intent.spec, SweepSpec)
    return replace(intent, spec=replace(intent.spec, code=plan.name))


def with_space(intent: Intent, plan: Plan, space: Config) -> Intent:
    """Make the space part of the experiment, and fit the plan to the earlier run's trials."""
    spec, searcher = intent.spec, plan.searcher
    assert isinstance(spec, SweepSpec)
    if own := spec.trial.experiment:
        rest = {key: own[key] for key in sorted(own) if not key.startswith(_SPACE)}
        experiment = rest | of_space(searcher._own_settings) | of_space(space)
        spec = replace(spec, trial=replace(spec.trial, experiment=experiment))
    intent = replace(intent, spec=spec)
    earlier = Snapshot.read(intent.folder) if is_run(intent.folder.path) else None
    if earlier is None or earlier.kind != "sweep" or intent.fresh:
        return intent
    if (seed := earlier.training.experiment.get(SEED)) and spec.trial.experiment:
        trial = replace(spec.trial, experiment={SEED: seed} | spec.trial.experiment)
        intent = replace(intent, spec=(spec := replace(spec, trial=trial)))
    parts = {each.part for each in differences(*comparable(earlier.run.spec, spec))}
    is_changed = bool(parts & {Part.SPACE, Part.SEARCH})
    if is_changed and not earlier.tree.has_results:  # The earlier trials are of another space.
        return replace(intent, fresh=bool(earlier.trials) and not earlier.has_live_job)
    configs = [run.first_spec.config or {} for run in earlier.trials.values()]
    spec = replace(spec, planned=searcher._skip_covered(configs, spec.planned))
    trials = _updated(earlier.trials, plan, space, intent.allowed) if is_changed else {}
    return replace(intent, spec=spec, trials=trials)


def _updated(trials: Runs, plan: Plan, space: Config, allowed: Allowed) -> dict[str, TrialSpec]:
    """The unfinished trials, with the space's constants as they are now."""
    updated, tree = {}, parse_space(space)
    for name, trial in trials.items() if allowed else ():
        spec = trial.next_spec
        assert isinstance(spec, TrialSpec)
        if trial.state is not State.FINISHED:
            old = loads(spec.pickled)
            config = _with_drawn(tree, old, random.Random(spec.index))
            config = merged(old, config)  # A searcher may have a space of its own.
            resources = plan.resources_for(config)
            updated[name] = TrialSpec(spec.index, view(config), dumps(config), resources, spec.told)
    return updated


def _with_drawn(tree: Subspace, old: Any, rng: random.Random) -> Any:
    """The space, with what an earlier trial drew for each of its domains."""
    had, drawn = contents(old), {}
    for key, part in tree.parts.items():
        if isinstance(part, Subspace):
            drawn[key] = _with_drawn(part, had.get(key), rng)
        else:
            drawn[key] = (
                had[key] if key in had else pick(part, rng, 0, old if is_section(old) else {})
            )
    return rebuild(tree.container, drawn)
