"""Standing between the user's code and a function of a tracker's client."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from runward._worker.trackers.own_runs import OwnRuns


class Call:
    """A call that has not been made yet. Its arguments are read by name."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function, self._bound = function, bound
        bound.apply_defaults()

    def __getitem__(self, name: str) -> Any:
        """None for an argument that this version of the client doesn't have."""
        return self._bound.arguments.get(name)

    def __call__(self, **changes: Any) -> Any:
        self._bound.arguments.update(changes)
        return self._function(*self._bound.args, **self._bound.kwargs)


def intercept(owner: Any, name: str, handler: Callable[[Call], Any], runs: OwnRuns) -> None:
    function = getattr(owner, name)
    signature = inspect.signature(function)

    @wraps(function)
    def intercepted(*arguments: Any, **keywords: Any) -> Any:
        if runs.is_in_child:
            return function(*arguments, **keywords)
        return handler(Call(function, signature.bind(*arguments, **keywords)))

    setattr(owner, name, intercepted)
