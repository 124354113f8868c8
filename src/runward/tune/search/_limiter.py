"""Ray Tune's other way of saying `max_concurrent_trials`."""

from typing import Any

from runward._core.children.search import Searcher
from runward._model.errors import UsageError
from runward._values.arguments import whole
from runward._values.unsupported import unsupported


@unsupported()
class ConcurrencyLimiter:
    """A searcher, of whose trials at most `max_concurrent` run at once. `batch` isn't supported."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        if batch:
            raise UsageError("trials aren't batched: leave batch out, or use max_concurrent=1")
        self._searcher = check_searcher("searcher", searcher)
        self._limit = whole("max_concurrent", max_concurrent, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {"searcher": self._searcher, "max_concurrent": self._limit}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._searcher, self._limit = state["searcher"], state["max_concurrent"]


def check_searcher(name: str, searcher: Searcher) -> Searcher:
    if isinstance(searcher, type):
        raise UsageError(f"give an instance, not the class: {searcher.__name__}()")
    if not hasattr(searcher, "_recall"):
        raise UsageError(f"{name} must be one of those in runward.tune.search")
    return searcher


def unwrapped(
    searcher: Searcher | ConcurrencyLimiter | None, limit: int | None
) -> tuple[Searcher | None, int | None]:
    """The searcher itself, and the lower of its limit and this one."""
    if not isinstance(searcher, ConcurrencyLimiter):
        return searcher, limit
    return searcher._searcher, min(searcher._limit, limit or searcher._limit)
