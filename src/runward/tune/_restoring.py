"""Carrying a sweep on with other code, or another space, than it was started with."""

from typing import Literal

from msgspec.structs import replace

from runward._core.errors import UsageError
from runward._core.metrics import brief_value, differs, flatten, view
from runward._core.search import Config, Plan, Searcher
from runward._core.spec import SweepSpec, TrialSpec
from runward._store import code
from runward._store.code import Code
from runward._store.folder import Folder, is_run
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward.train._shipping import ship
from runward.train._specs import build_code
from runward.tune._space.domains import Grid, parse_space
from runward.tune._trainables import Trainable, shared_training
from runward.tune.search import BasicVariantGenerator

Errored = Literal["keep", "resume", "restart"]


def revised(
    folder: Folder, trainable: Trainable | None, space: Config | None, errored: Errored
) -> tuple[Intent, list[Code]]:
    """The stored spec with new code or a new space."""
    spec = Snapshot.read(folder).run.spec
    assert isinstance(spec, SweepSpec)
    if trainable is None and space is None:
        return Intent(str(folder.root), spec, errored), []
    plan: Plan = code.load(folder, spec.code)
    files: list[Code] = []
    if trainable is not None:
        training, resources_for = shared_training(trainable, space or {})
        trial, files = build_code(training, spec.trial, snapshot=bool(spec.trial.origin.source))
        spec, plan = replace(spec, trial=trial), replace(plan, resources_for=resources_for)
    if space is not None:
        spec = replace(spec, planned=plan.searcher._plan(space, spec.num_samples, spec.objective))
        check_grid(folder, plan.searcher, space)
    files.append(ship(plan, {"param_space": space}))
    return Intent(str(folder.root), replace(spec, code=files[-1].name), errored), files


def check_grid(folder: Folder, searcher: Searcher, space: Config) -> None:
    """Cells are known by number, so a grid that renumbers those done would skip and repeat some."""
    if not isinstance(searcher, BasicVariantGenerator) or not is_run(folder.path):
        return
    tree = parse_space(space)
    axes = [name for name, domain in tree.walk() if isinstance(domain, Grid) and not domain.parts]
    searcher._start(0)  # No seed moves a grid.
    for name, trial in Snapshot.read(folder).trials.items() if axes else ():
        assert isinstance(trial.spec, TrialSpec)
        if (config := searcher._suggest(trial.spec.index)) is None:
            return
        old, new = flatten(trial.spec.config), flatten(view(config))
        for key in new:
            on_grid = any(f"{key}/".startswith(f"{axis}/") for axis in axes)
            if on_grid and differs(old.get(key), new[key]):
                raise UsageError(
                    f"{folder.name}/{name} has {key}={brief_value(old.get(key))} where this grid "
                    f"has {key}={brief_value(new[key])}. Choose another name for a new sweep, or "
                    "add values only at the end of the last grid_search"
                )
