"""Search with any of Optuna's samplers, through a study that lives in the controller's memory.

The study's trials are numbered as the sweep's are. After a resume each one is asked for again, with
its parameters read back from its config and held fixed.
"""

import importlib.util
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from runward._core.children.search import Config, SearchRule, Warn
from runward._model.errors import UsageError
from runward._model.spec import Objective
from runward._store.code.pickling import Pickler, loads
from runward._values.metrics import number
from runward._values.unsupported import unsupported
from runward._values.words import needs_extra
from runward.tune._base import Metric, Modes, StoredAsSettings, agreed, objectives_of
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
class OptunaSearch(StoredAsSettings, SearchRule):
    """Let an Optuna sampler, TPE by default, choose each config from the results so far.

    The space is the Tuner's `param_space`, with `space` laid over it: a dict that may hold Optuna's
    distributions, or a function of an Optuna trial, which may return a dict of further values.
    `metric` and `mode` may be lists, for several objectives. `seed` takes the place of the sweep's
    seed. A nested parameter is named like "optimizer/lr".
    """

    _STORED = (
        "metric",
        "mode",
        "objective",
        "further_objectives",
        "space",
        "points_to_evaluate",
        "pickled_sampler",
        "seed",
        "param_space",
        "max_trials",
    )

    def __init__(
        self,
        space: Config | Callable[["Trial"], Config | None] | None = None,
        metric: Metric = None,
        mode: Modes = None,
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
        self._space = space
        objectives_of(metric, mode)
        self._metric, self._mode = metric, mode
        self._points_to_evaluate = as_points(points_to_evaluate)
        self._pickled_sampler = _pickle_with_locks(sampler)
        self._seed = None if seed is None else as_seed(seed, "seed")
        self._param_space: Config = {}
        self._max_trials: int | None = None

    @property
    def _own_settings(self) -> Config:
        own = {"space": self._space, "points_to_evaluate": self._points_to_evaluate}
        return {name: value for name, value in own.items() if value}

    @property
    def _own_objectives(self) -> tuple[Objective, ...]:
        return objectives_of(self._metric, self._mode)

    @property
    def _parameters(self) -> Config | None:
        return None if callable(self._space) else self._space or {}

    @property
    def _objectives(self) -> list[Objective]:
        return [self._objective, *(self._further_objectives or ())]

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        self._objective, *self._further_objectives = agreed(
            self, self._metric, self._mode, objectives
        )
        self._param_space, self._max_trials = space, None if num_samples == -1 else num_samples
        self._parse()
        return self._max_trials

    def _parse(self) -> None:
        self._parsed: DeclaredSpace | DefineByRunSpace
        if callable(self._space):
            self._parsed = DefineByRunSpace(self._space, self._param_space)
        else:
            self._parsed = DeclaredSpace(merge(self._param_space, self._space or {}))
        self._queue = [self._parsed.params_of_point(point) for point in self._points_to_evaluate]

    def _start(self, seed: int, warn: Warn) -> None:
        import optuna

        self._parse()
        seed = seed if self._seed is None else self._seed
        sampler = loads(self._pickled_sampler)
        with _quiet():
            self._study = optuna.create_study(
                sampler=sampler or optuna.samplers.TPESampler(seed=seed % 2**32),
                pruner=optuna.pruners.NopPruner(),
                directions=[
                    "maximize" if x.mode == "max" else "minimize" for x in self._objectives
                ],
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
        if self._has_run_out or (self._max_trials is not None and index >= self._max_trials):
            return None
        with _quiet():
            if self._recalled:
                self._move_past_recalled()
            trial = self._ask()
            if self._has_run_out:
                return None
            config = self._parsed.suggest(trial)
        self._running[index] = trial
        if index < len(self._points_to_evaluate) and isinstance(self._parsed, DeclaredSpace):
            config = pin(
                config, self._points_to_evaluate[index]
            )  # constants too, and nothing rounded
        return config

    def _recall(self, index: int, config: Config) -> None:
        from optuna.samplers import PartialFixedSampler

        self._recalled += 1
        sampler = self._study.sampler
        with _quiet():
            trial = self._ask()
            try:
                # Unlike a queued trial, this one passes through the sampler, which may label it.
                params = self._parsed.params_of(config)
                self._study.sampler = PartialFixedSampler(params, sampler)
                self._parsed.suggest(trial)
            except ValueError:
                # No option matches a chosen object, so the trial fails lest another be credited.
                self._study.tell(trial, None)
            else:
                self._running[index] = trial
            finally:
                self._study.sampler = sampler

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        # Optuna fails a trial that has a NaN. A trial that was stopped early counts as
        # complete, since most samplers learn nothing from a pruned one.
        if trial := self._running.pop(index, None):
            found = (number(dict(metrics or {}), each.metric) for each in self._objectives)
            with _quiet():
                self._study.tell(trial, [math.nan if value is None else value for value in found])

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
        """Advance the sampler, which was unpickled as new and would repeat its first points."""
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
    """Pickle a sampler. Optuna's genetic samplers hold a lock, which plain pickle refuses."""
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
