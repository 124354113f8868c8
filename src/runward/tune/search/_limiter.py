"""Ray Tune's other way of saying `max_concurrent_trials`."""

from runward._core.children.search import Searcher
from runward._model.errors import UsageError
from runward._values.arguments import provided, whole
from runward._values.unsupported import unsupported
from runward.tune._base import StoredAsSettings


@unsupported()
class ConcurrencyLimiter(StoredAsSettings):
    """A searcher, of whose trials at most `max_concurrent` run at once. `batch` isn't supported."""

    _STORED = ("searcher", "max_concurrent")

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        if batch:
            raise UsageError("trials aren't batched: leave batch out, or use max_concurrent=1")
        self._searcher = provided("searcher", searcher, "_recall", "runward.tune.search")
        self._max_concurrent = whole("max_concurrent", max_concurrent, 1)


def unwrapped(
    searcher: Searcher | ConcurrencyLimiter | None, limit: int | None
) -> tuple[Searcher | None, int | None]:
    """Return the searcher inside a limiter, and the lower of the two limits."""
    if not isinstance(searcher, ConcurrencyLimiter):
        return searcher, limit
    return searcher._searcher, min(searcher._max_concurrent, limit or searcher._max_concurrent)
