"""Search spaces in Optuna's terms: from a trial to a config, and from a config back."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import cloudpickle

from runward._core.children.search import Config
from runward._model.errors import UsageError
from runward._values import omega
from runward.tune._space.containers import contents, is_domain, is_section, join, rebuild
from runward.tune._space.domains import (
    Choice,
    Domain,
    Float,
    Grid,
    Integer,
    Normal,
    SampleFrom,
    Subspace,
    check_depth,
    parse_space,
)
from runward.tune._space.functions import choice
from runward.tune._space.hidden import domains_in, refuse_hidden
from runward.tune._space.points import pin

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import FloatDistribution, IntDistribution

Params = dict[str, Any]
"""A trial's values as Optuna knows them, by flat name."""

_INEXPRESSIBLE = {
    Grid: "grid_search. Use choice, with sampler=optuna.samplers.GridSampler(...) to try them all",
    SampleFrom: "sample_from. Work the value out in the trainable, or give `space` a function",
    Normal: "randn or qrandn. Use uniform or quniform, with bounds",
}


class DeclaredSpace:
    """A space that is a dict of domains."""

    def __init__(self, space: Config) -> None:
        self._tree = parse_space(_adopt_distributions(space, "", 0))
        refuse_hidden(self._tree.container)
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


class DefineByRunSpace:
    """A space that a function defines as it runs."""

    def __init__(self, define: Callable[["Trial"], Config | None], constants: Config) -> None:
        if searched := list(parse_space(constants).parts):
            raise UsageError(
                f"param_space searches {searched[0]!r}, but OptunaSearch's space is a function. "
                "Suggest the value there, and keep param_space for constants"
            )
        refuse_hidden(constants)
        self._define = define
        self._constants = constants

    def suggest(self, trial: "Trial") -> Config:
        returned = self._define(trial)
        if not isinstance(returned, Mapping | None):
            raise UsageError(
                f"OptunaSearch's space function must return a dict or None, not {returned!r}"
            )
        params = trial.params
        config: Config = merge(merge(self._constants, params), returned or {})
        if searched := next(domains_in(config), None):
            raise UsageError(
                f"OptunaSearch's space function returns a domain for {searched!r}. "
                "Have the trial that it is given suggest the value"
            )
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
        for key, value in contents(config).items():
            params[join(name, key)] = value
            if is_section(value):
                params |= self.params_of(value, join(name, key))
        return params

    params_of_point = params_of


class _Distribution(Domain):
    """One of Optuna's numeric distributions, whose steps count from `low` and not from zero."""

    __match_args__ = ("of",)

    def __init__(self, of: "FloatDistribution | IntDistribution") -> None:
        self.of = of


def _adopt_distributions(value: Any, name: str, depth: int) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    check_depth(name, depth)
    if isinstance(value, CategoricalDistribution):
        return choice(value.choices)
    if isinstance(value, FloatDistribution | IntDistribution):
        return _Distribution(value)
    changes = {
        key: adopted
        for key, item in contents(value).items()
        if (adopted := _adopt_distributions(item, join(name, key), depth + 1)) is not item
    }
    return rebuild(value, changes) if changes else value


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
        case Subspace(container=container, parts=parts):
            drawn = {key: _suggest(part, trial, join(name, key)) for key, part in parts.items()}
            return rebuild(container, drawn)
    raise AssertionError(domain)


def _params(domain: Domain, value: Any, name: str) -> Params:
    """The reverse of `_suggest`. What is still a domain in `value` is left to the sampler."""
    if is_domain(value):
        return {}
    if isinstance(domain, Subspace):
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
    assert isinstance(domain, Subspace)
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


def merge(base: Any, extra: Mapping[Any, Any]) -> Any:
    """`extra` laid over `base`, with names like "a/b" taken to be nested."""
    if omega.is_config(extra) and not omega.is_config(base):  # Its interpolations must stay in it.
        return rebuild(extra, merge(base, contents(extra)))
    for key, value in contents(extra).items():
        if isinstance(key, str) and "/" in key:
            key, _, rest = key.partition("/")
            value = {rest: value}
        if is_section(value):
            below = contents(base).get(key)
            value = merge(below if is_section(below) else {}, value)
        base = rebuild(base, {key: value})
    return base
