"""Search with any of Optuna's samplers, through a study that lives in the controller's memory.

The study's trials are numbered as the sweep's are. After a resume each one is asked for again, with
its parameters read back from its config and held fixed.
"""

import importlib.util
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from runward._core.children.search import Config
from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective
from runward._store.code.pickling import Pickler, loads
from runward._values.metrics import number
from runward._values.unsupported import unsupported
from runward._values.words import needs_extra
from runward.tune._objective import OwnObjective
from runward.tune._space.domains import as_seed
from runward.tune._space.points import as_points, pin
from runward.tune.search._optuna_space import DeclaredSpace, DefineByRunSpace, merge

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.samplers import BaseSampler

__all__ = ["OptunaSearch"]


@unsupported(
    study_name="the study lives in the sweep; name that with RunConfig(name=...)",
    storage="the sweep's folder holds the history; Tuner.restore carries on from it",
    evaluated_rewards="list the points in points_to_evaluate alone, and they will be run",
)
class OptunaSearch:
    """Let an Optuna sampler, TPE by default, choose each config from the results so far.

    The space is the Tuner's `param_space`, with `space` laid over it: a dict that may hold Optuna's
    distributions, or a function of an Optuna trial, which may return a dict of further values.
    `seed` takes the place of the sweep's seed. A nested parameter is named like "optimizer/lr".
    """

    def __init__(
        self,
        space: Config | Callable[["Trial"], Config | None] | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        points_to_evaluate: Iterable[Mapping[str, Any]] | None = None,
        sampler: "BaseSampler | None" = None,
        *,
        seed: int | None = None,
    ) -> None:
        if importlib.util.find_spec("optuna") is None:
            raise UsageError(needs_extra("OptunaSearch", "optuna"))
        import optuna

        if not (space is None or isinstance(space, Mapping) or callable(space)):
            raise UsageError(f"OptunaSearch needs space to be a dict or a function, not {space!r}")
        if not isinstance(sampler, optuna.samplers.BaseSampler | None):
            raise UsageError(f"sampler must be one such as TPESampler(), not {sampler!r}")
        if sampler is not None and seed is not None:
            raise UsageError("seed is for the default sampler. Give it to your sampler instead")
        self._own_space = space
        self._own = OwnObjective("OptunaSearch", metric, mode)
        self._points = as_points(points_to_evaluate)
        self._pickled_sampler = _pickle_with_locks(sampler)
        self._seed = None if seed is None else as_seed(seed, "seed")
        self._param_space: Config = {}
        self._planned: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            "space": self._own_space,
            "metric": self._own.metric,
            "mode": self._own.mode,
            "points_to_evaluate": self._points,
            "pickled_sampler": self._pickled_sampler,
            "seed": self._seed,
            "param_space": self._param_space,
            "max_trials": self._planned,
            "objective": getattr(self, "_objective", None),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._own = OwnObjective("OptunaSearch", state["metric"], state["mode"])
        self._own_space, self._points = state["space"], state["points_to_evaluate"]
        self._pickled_sampler, self._seed = state["pickled_sampler"], state["seed"]
        self._param_space, self._planned = state["param_space"], state["max_trials"]
        self._objective: Objective = state["objective"]

    @property
    def _own_objective(self) -> Objective | None:
        return self._own.complete

    @property
    def _own_settings(self) -> Config:
        own = {"space": self._own_space, "points_to_evaluate": self._points}
        return {name: value for name, value in own.items() if value}

    def _plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        self._objective = self._own.resolve(objective)
        self._param_space, self._planned = space, None if num_samples == -1 else num_samples
        self._parse()
        return self._planned

    def _parse(self) -> None:
        self._space: DeclaredSpace | DefineByRunSpace
        if callable(self._own_space):
            self._space = DefineByRunSpace(self._own_space, self._param_space)
        else:
            self._space = DeclaredSpace(merge(self._param_space, self._own_space or {}))
        self._queue = [self._space.params_of_point(point) for point in self._points]

    def _start(self, seed: int) -> None:
        import optuna

        self._parse()
        seed = seed if self._seed is None else self._seed
        sampler = loads(self._pickled_sampler)
        with _quiet():
            self._study = optuna.create_study(
                sampler=sampler or optuna.samplers.TPESampler(seed=seed % 2**32),
                pruner=optuna.pruners.NopPruner(),
                direction="maximize" if self._objective.mode == "max" else "minimize",
            )
            for params in self._queue:
                self._study.enqueue_trial(params)
        # Samplers that run out of points call this, and outside `optimize` the original raises.
        self._study.stop = self._run_out  # type: ignore[method-assign]
        self._running: dict[int, Trial] = {}
        self._grid_ids: set[int] = set()
        self._has_run_out = False
        self._recalled = 0

    def _suggest(self, index: int) -> Config | None:
        if self._has_run_out or (self._planned is not None and index >= self._planned):
            return None
        with _quiet():
            if self._recalled:
                self._move_past_recalled()
            trial = self._ask()
            if self._has_run_out:
                return None
            config = self._space.suggest(trial)
        self._running[index] = trial
        if index < len(self._points) and isinstance(self._space, DeclaredSpace):
            config = pin(config, self._points[index])  # constants too, and nothing rounded
        return config

    def _recall(self, index: int, config: Config) -> None:
        import optuna

        self._recalled += 1
        sampler = self._study.sampler
        with _quiet():
            trial = self._ask()
            try:
                # Unlike a queued trial, this one passes through the sampler, which may label it.
                params = self._space.params_of(config)
                self._study.sampler = optuna.samplers.PartialFixedSampler(params, sampler)
                self._space.suggest(trial)
            except ValueError:
                # A chosen object isn't recognised. Better to lose the trial than to credit another.
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                self._running[index] = trial
            finally:
                self._study.sampler = sampler

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        import optuna

        trial = self._running.pop(index, None)
        if trial is None:
            return
        value = number(dict(metrics or {}), self._objective.metric)
        with _quiet():
            if value is None or math.isnan(value):
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:  # also if it was stopped early: most samplers learn nothing from a pruned trial
                self._study.tell(trial, value)

    def _ask(self) -> "Trial":
        trial = self._study.ask()
        # GridSampler hands out points again while its last ones are still running.
        grid_id = self._study.get_trials(deepcopy=False)[trial.number].system_attrs.get("grid_id")
        if grid_id in self._grid_ids:
            self._run_out()
        elif grid_id is not None:
            self._grid_ids.add(grid_id)
        return trial

    def _run_out(self) -> None:
        self._has_run_out = True

    def _move_past_recalled(self) -> None:
        """A sampler comes out of its pickle as new, and would draw its first points again."""
        import optuna

        study, sampler = self._study, self._study.sampler
        sampler.reseed_rng()
        if isinstance(sampler, optuna.samplers.QMCSampler):  # it follows a sequence, not a seed
            last = study.get_trials(deepcopy=False)[self._recalled - 1]
            space = sampler.infer_relative_search_space(study, last)
            for _ in range(self._recalled):
                sampler.sample_relative(study, last, space)
        self._recalled = 0


def _pickle_with_locks(sampler: object) -> bytes:
    """Optuna's genetic samplers hold a lock, which can't be pickled. The copy gets a new one."""
    file = io.BytesIO()
    _LockPickler(file).dump(sampler)
    return file.getvalue()


class _LockPickler(Pickler):
    """Pickles a lock as a new lock."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type(threading.Lock())):
            return threading.Lock, ()
        return super().reducer_override(obj)


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep Optuna off the console, and leave its settings as they were for other studies."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
