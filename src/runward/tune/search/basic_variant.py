"""Grid and random search. A trial's config depends only on the seed and the trial's index."""

import random
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from runward._core.children.search import Config
from runward._model.reports import Metrics
from runward._model.spec import Objective
from runward._values.metrics import view
from runward._values.unsupported import unsupported
from runward.tune._space.description import cell_of
from runward.tune._space.domains import Function, Grid, as_seed, parse_space, pick
from runward.tune._space.hidden import refuse_hidden
from runward.tune._space.points import as_points, pin

__all__ = ["BasicVariantGenerator"]

MAX_COMPARED = 100_000
"""How far into a changed grid the cells of earlier trials are looked for."""


@unsupported(
    max_concurrent="use TuneConfig(max_concurrent_trials=...)",
    constant_grid_search="draw the random values yourself, and list them in a grid_search",
)
class BasicVariantGenerator:
    """The default searcher: `num_samples` passes over the grid, with fresh draws for each trial.

    Each of `points_to_evaluate` fixes some values for one of the first passes. `random_state`
    takes the place of the sweep's seed.
    """

    _own_objective: Objective | None = None
    _existing = 0
    _taken: Sequence[int] = ()
    """The number of trials that the sweep had when this was planned, and their positions in the
    search. Without these, a trial's index is its position."""

    def __init__(
        self,
        points_to_evaluate: Iterable[Mapping[str, Any]] | None = None,
        *,
        random_state: int | None = None,
    ) -> None:
        self._points = as_points(points_to_evaluate)
        self._random_state = None if random_state is None else as_seed(random_state)

    @property
    def _own_settings(self) -> Config:
        return {"points_to_evaluate": self._points} if self._points else {}

    def _plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        self._existing, self._taken = 0, ()
        whole = parse_space(space)
        pinned = [parse_space(pin(space, point)) for point in self._points]
        self._passes = [*pinned, whole]  # the last one repeats
        for tree in self._passes:
            refuse_hidden(tree.container)
        self._starts = [0, *accumulate(tree.cells for tree in pinned)]
        self._has_functions = any(
            isinstance(domain, Function) for tree in self._passes for _, domain in tree.walk()
        )
        repeats = max(num_samples - len(pinned), 0)
        self._planned = None if num_samples == -1 else self._starts[-1] + repeats * whole.cells
        return self._planned

    def _follow(self, configs: Sequence[Metrics]) -> int | None:
        """Leave out the cells that trials with these configs cover. Returns the new `_plan`."""
        tree = self._passes[-1]
        if not any(isinstance(domain, Grid) for _, domain in tree.walk()):
            return self._planned
        self._start(0)  # No seed moves a grid.
        left = Counter(cell_of(tree, config) for config in configs)
        taken: list[int] = []
        end = self._starts[-1] + tree.cells * len(configs)
        for position in range(min(self._planned or end, end, MAX_COMPARED + len(configs))):
            if len(taken) == len(configs):
                break
            cell = cell_of(tree, view(self._draw(position, position)))
            if left[cell]:
                left[cell] -= 1
                taken.append(position)
        if taken != list(range(len(configs))):
            self._existing, self._taken = len(configs), taken
            self._planned = self._planned and self._planned - len(taken) + len(configs)
        return self._planned

    def _start(self, seed: int) -> None:
        self._seed = seed if self._random_state is None else self._random_state

    def _suggest(self, index: int) -> Config | None:
        if self._planned is not None and index >= self._planned:
            return None
        free, taken = index - self._existing, self._taken
        return self._draw(
            free + bisect_right(range(len(taken)), free, key=lambda at: taken[at] - at), index
        )

    def _draw(self, position: int, index: int) -> Config:
        number = bisect_right(self._starts, position) - 1
        tree = self._passes[number]
        cell = (position - self._starts[number]) % tree.cells
        # Text is hashed into a seed, so neighbouring trials and sweeps draw unrelated numbers.
        rng = random.Random(f"{self._seed}/{index}")
        with ExitStack() as stack:
            if self._has_functions:
                stack.enter_context(_seeded_globals(rng))
            config: Config = pick(tree, rng, cell)
        if self._has_functions:  # They may have returned anything.
            refuse_hidden(config)
        return config

    def _recall(self, index: int, config: Config) -> None:
        """There is nothing to learn: no trial depends on another."""

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        """There is nothing to learn: no trial depends on another."""


@contextmanager
def _seeded_globals(rng: random.Random) -> Iterator[None]:
    """Seed the generators that `sample_from` functions use, and put them back afterwards."""
    # Both are drawn in any case, so that the rest of a config is the same with or without numpy.
    python_seed, numpy_seed = rng.getrandbits(64), rng.getrandbits(32)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(python_seed)
        # Not "numpy.random", which numpy imports only on first use, perhaps by the function.
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(numpy_seed)
        yield
