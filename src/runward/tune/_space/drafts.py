"""A config that is half drawn, and what a `sample_from` function sees of it.

Such a function may read any other value. So every random choice is made first, leaving a
`DeferredCall` for each function, and `resolve` then makes the calls in the order of their reads.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from runward._model.errors import UsageError
from runward._values import omega
from runward.tune._space.containers import contents, rebuild


@dataclass
class Draft:
    """A container whose domains have been drawn, though their functions may not have run."""

    container: Any
    drawn: Mapping[Any, Any]


@dataclass
class DrawContext:
    """What the domains share while one config is drawn."""

    rng: random.Random
    config: Draft = dataclasses.field(default_factory=lambda: Draft({}, {}))
    calling: list["DeferredCall"] = dataclasses.field(default_factory=list)
    results: dict["DeferredCall", Any] = dataclasses.field(default_factory=dict)


@dataclass(eq=False)
class DeferredCall:
    """A `sample_from` function, which runs when its value is first needed."""

    evaluate: Callable[[], Any]
    context: DrawContext
    name: str

    def result(self) -> Any:
        calling, results = self.context.calling, self.context.results
        if self in calling:
            cycle = " -> ".join(call.name for call in [*calling[calling.index(self) :], self])
            raise UsageError(f"sample_from values depend on each other in a cycle: {cycle}")
        if self not in results:
            calling.append(self)
            try:
                results[self] = self.evaluate()
            finally:
                calling.pop()
        return results[self]


def resolve(value: Any) -> Any:
    if isinstance(value, DeferredCall):
        return value.result()
    if isinstance(value, Draft):
        return rebuild(value.container, {key: resolve(item) for key, item in value.drawn.items()})
    return value


def _has_calls(value: Any) -> bool:
    if isinstance(value, Draft):
        return any(_has_calls(item) for item in value.drawn.values())
    return isinstance(value, DeferredCall)


@dataclass(frozen=True)
class _OmegaPath:
    """Where a value is in an OmegaConf config that is half drawn."""

    config: Draft
    path: tuple[Any, ...] = ()

    def read(self) -> Any:
        """The value, with its interpolations followed.

        A function that has not run is replaced by a reference to a key that doesn't exist. If the
        value depends on that function, OmegaConf's error names the key.
        """
        while True:
            waiting: dict[str, DeferredCall] = {}
            try:
                return reduce(getitem, self.path, _resolved_so_far(self.config, waiting))
            except Exception as error:
                needed = [call for key, call in waiting.items() if key in str(error)]
                if not needed:
                    raise
            needed[0].result()


def _resolved_so_far(value: Any, waiting: dict[str, DeferredCall]) -> Any:
    if isinstance(value, Draft):
        drawn = {key: _resolved_so_far(item, waiting) for key, item in value.drawn.items()}
        return rebuild(value.container, drawn)
    if isinstance(value, DeferredCall) and value not in value.context.results:
        waiting[key := f"sample_from_{len(waiting)}_has_not_run"] = value
        return f"${{{key}}}"
    return resolve(value)


class LazyView:
    """A container as a `sample_from` function sees it, when it holds other functions' values.

    Each value is resolved when it is read. Resolving all at once could call a function that is
    waiting for the one that reads.
    """

    def __init__(self, draft: Draft, place: _OmegaPath | None = None) -> None:
        self._draft = draft
        self._place = place or (_OmegaPath(draft) if omega.is_config(draft.container) else None)
        self._items = {**contents(draft.container), **draft.drawn}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._items:
            raise AttributeError(f"the config has no {name!r} here")
        value = self._read(name)
        return _DictView(Draft(value, {})) if type(value) is dict else value

    def __len__(self) -> int:
        return len(self._items)

    def _read(self, key: Any) -> Any:
        value = self._items[key]
        place = self._place and _OmegaPath(self._place.config, (*self._place.path, key))
        if isinstance(value, Draft) and _has_calls(value):
            if isinstance(value.container, Mapping):
                return _DictView(value, place)
            return (_ListView if isinstance(value.container, Sequence) else LazyView)(value, place)
        may_refer = isinstance(value, Draft | str) or omega.is_config(value)
        return place.read() if place and may_refer else resolve(value)


class _ListView(LazyView, Sequence[Any]):
    """The view of a list or a tuple."""

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        return [self._read(i) for i in found] if isinstance(found, range) else self._read(found)


class _DictView(LazyView, Mapping[Any, Any]):
    """The view of a mapping."""

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._items


class ConfigView(_DictView):
    """The whole config, which older functions reach as `spec.config` or `spec["config"]`."""

    @property
    def config(self) -> _DictView:
        return _DictView(self._draft)

    def __getitem__(self, key: Any) -> Any:
        return self.config if key == "config" and key not in self else self._read(key)
