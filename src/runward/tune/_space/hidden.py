"""Refusing the domains that no searcher would draw, and that a trial would get as they are."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import cloudpickle

from runward._model.errors import UsageError
from runward._values import omega
from runward.tune._space.containers import TAG, contents, is_domain, join, rebuild
from runward.tune._space.domains import Options, as_domain

_FOREIGN = {
    "ray.tune.search.sample": "one of Ray's domains. Use the same function of runward.tune",
    "optuna.distributions": "one of Optuna's distributions, which only OptunaSearch draws from",
}


def domains_in(value: Any, name: str = "") -> Iterator[str]:
    """The names of the domains in `value`. Raises if it holds one that can't be drawn."""
    if problem := _FOREIGN.get(type(value).__module__):
        raise UsageError(f"{name!r} is {problem}")
    if isinstance(value, int | float | str | None) or not _mentions(value, TAG, *_FOREIGN):
        return
    if domain := as_domain(value):
        yield name
        for option in contents(domain.values if isinstance(domain, Options) else ()).values():
            yield from domains_in(option, name)
        return
    found = [
        at for key, item in contents(value).items() for at in domains_in(item, join(name, key))
    ]
    if not found and _mentions(value, TAG):
        raise UsageError(
            f"{name!r} is a {type(value).__name__} with a domain in it, which can't be drawn "
            "there. Use a dict, a list, a tuple or a dataclass, and make the object in the trial"
        )
    yield from found


def refuse_hidden(space: Any) -> None:
    """Refuse the domains that can't be drawn. Parse the space first, which refuses a cycle."""
    list(domains_in(space))
    _refuse_references(space, "")


def _refuse_references(value: Any, name: str) -> None:
    """A part of an OmegaConf config may refer to the rest, where no domain is drawn."""
    if not omega.is_config(value):
        for key, item in contents(value).items():
            _refuse_references(item, join(name, key))
    elif TAG in str(omega.shown(_without_domains(value))):
        raise UsageError(
            f"{name or 'param_space'!r} is part of an OmegaConf config, and refers to a domain in "
            "another part. Put the whole config in param_space"
        )


def _without_domains(config: Any) -> Any:
    parts = {key: item for key, item in contents(config).items() if omega.is_config(item)}
    return rebuild(
        config,
        {key: 0 if is_domain(item) else _without_domains(item) for key, item in parts.items()},
    )


def _mentions(value: Any, *words: str) -> bool:
    """Whether its pickle has any of the words. A pickle has all that a trial would get."""
    file = io.BytesIO()
    with suppress(Exception):  # What can't be pickled is refused when it is shipped.
        _DataPickler(file, protocol=5, buffer_callback=lambda _: None).dump(value)
    return any(word.encode() in file.getvalue() for word in words)


class _DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles only the data of a config, so that it can be searched for domains."""

    def reducer_override(self, obj: Any) -> Any:
        """A function's globals and a dataclass's defaults are no part of a config."""
        if omega.is_config(obj):  # Nor is the rest of the config that this one is a part of.
            return int, (omega.written(obj),)
        if isinstance(obj, FunctionType) or (isinstance(obj, type) and is_dataclass(obj)):
            return int, ()
        return super().reducer_override(obj)
