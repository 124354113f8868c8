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
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cloudpickle

from runward._core.arguments import lacks
from runward._core.errors import UsageError
from runward._core.metrics import Mode, number
from runward._core.search import Config
from runward._core.spec import Objective
from runward.tune._objective import OwnObjective
from runward.tune._space.containers import contents, join, rebuild
from runward.tune._space.domains import (
    Choice,
    Domain,
    Float,
    Function,
    Grid,
    Integer,
    Nest,
    Normal,
    as_seed,
    parse_space,
)
from runward.tune._space.functions import choice
from runward.tune._space.points import as_points, pin

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import FloatDistribution, IntDistribution
    from optuna.samplers import BaseSampler

__all__ = ["OptunaSearch"]

Params = dict[str, Any]
"""A trial's values as Optuna knows them, by flat name."""

_INEXPRESSIBLE = {
    Grid: "grid_search. Use choice, with sampler=optuna.samplers.GridSampler(...) to try them all",
    Function: "sample_from. Work the value out in the trainable, or give `space` a function",
    Normal: "randn or qrandn. Use uniform or quniform, with bounds",
}


@lacks(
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
            raise UsageError("OptunaSearch needs Optuna: pip install 'runward[optuna]'")
        import optuna

        if not (space is None or isinstance(space, dict) or callable(space)):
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

    @property
    def objective(self) -> Objective | None:
        return self._own.whole

    def plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        self._objective = self._own.resolve(objective)
        self._space: _DeclaredSpace | _DefinedSpace
        if callable(self._own_space):
            self._space = _DefinedSpace(self._own_space, space)
        else:
            self._space = _DeclaredSpace(_merge(space, self._own_space or {}))
        self._queue = [self._space.params_of_point(point) for point in self._points]
        self._planned = None if num_samples == -1 else num_samples
        return self._planned

    def start(self, seed: int) -> None:
        import optuna

        seed = seed if self._seed is None else self._seed
        sampler = cloudpickle.loads(self._pickled_sampler)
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

    def suggest(self, index: int) -> Config | None:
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
        if index < len(self._points) and isinstance(self._space, _DeclaredSpace):
            config = pin(config, self._points[index])  # constants too, and nothing rounded
        return config

    def recall(self, index: int, config: Config) -> None:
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

    def tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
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


class _DeclaredSpace:
    """A space that is a dict of domains."""

    def __init__(self, space: Config) -> None:
        parse_space(space)  # first, as it refuses a space that holds itself
        self._tree = parse_space(_adopt_distributions(space))
        if not self._tree.parts:
            raise UsageError(
                "OptunaSearch has nothing to search: put a domain such as tune.uniform(0, 1) in "
                "param_space"
            )
        for name, domain in self._tree.walk():
            if problem := _INEXPRESSIBLE.get(type(domain)):
                raise UsageError(f"OptunaSearch can't search {name!r}: it has no {problem}")

    def suggest(self, trial: "Trial") -> Config:
        config: Config = _suggest(self._tree, trial, "")
        return config

    def params_of(self, config: Config) -> Params:
        return _params(self._tree, config, "")

    def params_of_point(self, point: Mapping[str, Any]) -> Params:
        return self.params_of(pin(self._tree.container, point))


class _DefinedSpace:
    """A space that a function defines as it runs."""

    def __init__(self, define: Callable[["Trial"], Config | None], constants: Config) -> None:
        if searched := list(parse_space(constants).parts):
            raise UsageError(
                f"param_space searches {searched[0]!r}, but OptunaSearch's space is a function. "
                "Suggest the value there, and keep param_space for constants"
            )
        self._define = define
        self._constants = constants

    def suggest(self, trial: "Trial") -> Config:
        returned = self._define(trial)
        if not isinstance(returned, dict | None):
            raise UsageError(
                f"OptunaSearch's space function must return a dict or None, not {returned!r}"
            )
        params = trial.params
        config = _merge(_merge(self._constants, params), returned or {})
        kept = self.params_of(config)
        for name, value in params.items():
            if name not in kept or not _same(kept[name], value):
                raise UsageError(
                    f"OptunaSearch's space function suggests {name!r}, then replaces it. A resumed "
                    "sweep needs the suggested value: give one of the two another name"
                )
        return config

    def params_of(self, config: Mapping[str, Any], name: str = "") -> Params:
        """Every value under its flat name, since only the function knows which it will ask for."""
        params = {}
        for key, value in config.items():
            params[join(name, key)] = value
            if isinstance(value, dict):
                params |= self.params_of(value, join(name, key))
        return params

    params_of_point = params_of


@dataclass(frozen=True)
class _Distribution(Domain):
    """One of Optuna's numeric distributions, whose steps count from `low` and not from zero."""

    of: "FloatDistribution | IntDistribution"


def _adopt_distributions(value: Any) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(value, CategoricalDistribution):
        return choice(value.choices)
    if isinstance(value, FloatDistribution | IntDistribution):
        return _Distribution(value)
    if isinstance(value, dict):
        return rebuild(value, {key: _adopt_distributions(item) for key, item in value.items()})
    return value


def _suggest(domain: Domain, trial: "Trial", name: str) -> Any:
    from optuna.distributions import IntDistribution

    # Optuna has no steps on a log scale, so those values are rounded afterwards.
    match domain:
        case Float(lower, upper, log, q):
            value = trial.suggest_float(name, lower, upper, step=None if log else q, log=log)
            return domain.snap(value)
        case Integer(lower, upper, log, q):
            return domain.snap(trial.suggest_int(name, lower, upper, step=1 if log else q, log=log))
        case _Distribution(IntDistribution() as of):
            return trial.suggest_int(name, of.low, of.high, step=of.step, log=of.log)
        case _Distribution(of):
            return trial.suggest_float(name, of.low, of.high, step=of.step, log=of.log)
        case Choice():
            labels = _labels(domain)
            position = labels.index(trial.suggest_categorical(name, labels))
            if position in domain.parts:
                return _suggest(domain.parts[position], trial, join(name, position))
            return domain.values[position]
        case Nest(container=container, parts=parts):
            drawn = {key: _suggest(part, trial, join(name, key)) for key, part in parts.items()}
            return rebuild(container, drawn)
    raise AssertionError(domain)


def _params(domain: Domain, value: Any, name: str) -> Params:
    """The reverse of `_suggest`. What is still a domain in `value` is left to the sampler."""
    if isinstance(value, Domain):
        return {}
    if isinstance(domain, Nest):
        items = contents(value)
        params: Params = {}
        for key in domain.parts.keys() & items.keys():
            params |= _params(domain.parts[key], items[key], join(name, key))
        return params
    if not isinstance(domain, Choice):
        if not hasattr(value, "__float__"):
            raise UsageError(f"{name!r} must be a number, not {value!r}")
        return {name: value}
    position = _position(domain, value)
    if position is None:
        raise UsageError(f"{value!r} is not one of the choices for {name!r}")
    part = domain.parts.get(position)
    within = {} if part is None else _params(part, value, join(name, position))
    return {name: _labels(domain)[position], **within}


def _labels(domain: Choice) -> list[Any]:
    """Optuna's names for the options: themselves if they are plain and distinct, else positions."""
    values = domain.values
    plain = all(isinstance(value, str | int | float | None) for value in values)
    if plain and len({value for value in values if value == value}) == len(values):  # NaN isn't
        return list(values)
    return list(range(len(values)))


def _position(domain: Choice, value: Any) -> int | None:
    """Which option `value` came from. One of the same type comes first, since 1 == 1.0 == True."""
    fitting = [
        position
        for position, option in enumerate(domain.values)
        if (_fits(part, value) if (part := domain.parts.get(position)) else _same(option, value))
    ]
    return min(fitting, key=lambda at: type(domain.values[at]) is not type(value), default=None)


def _fits(domain: Domain, value: Any) -> bool:
    """Whether `value` could have been drawn from `domain`."""
    if isinstance(domain, Choice):
        return _position(domain, value) is not None
    if isinstance(domain, Float | Integer):
        return isinstance(value, int | float) and domain.lower <= value <= domain.upper
    assert isinstance(domain, Nest)
    expected, items = contents(domain.container), contents(value)
    return expected.keys() == items.keys() and all(
        _fits(domain.parts[key], item) if key in domain.parts else _same(expected[key], item)
        for key, item in items.items()
    )


def _same(one: Any, other: Any) -> bool:
    """Equality that survives pickling, even for functions, arrays and objects without `==`."""
    try:
        if one is other or one == other:
            return True
    except (ValueError, RuntimeError):  # arrays and tensors compare item by item
        pass
    return type(one) is type(other) and cloudpickle.dumps(one) == cloudpickle.dumps(other)


def _merge(base: Config, extra: Mapping[Any, Any]) -> Config:
    """`extra` laid over `base`, with names like "a/b" taken to be nested."""
    for key, value in extra.items():
        if isinstance(key, str) and "/" in key:
            key, _, rest = key.partition("/")
            value = {rest: value}
        if isinstance(value, dict):
            below = base.get(key)
            value = _merge(below if isinstance(below, dict) else {}, value)
        base = {**base, key: value}
    return base


def _pickle_with_locks(sampler: object) -> bytes:
    """Optuna's genetic samplers hold a lock, which can't be pickled. The copy gets a new one."""
    file = io.BytesIO()
    _LockPickler(file).dump(sampler)
    return file.getvalue()


class _LockPickler(cloudpickle.Pickler):  # type: ignore[misc]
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
