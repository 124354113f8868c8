"""Grid and random search. A trial's config depends only on the seed and the trial's index."""

import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

from runward._core.children.search import Config, SearchRule, Warn
from runward._model.reports import Metrics
from runward._model.spec import Objective
from runward._values.metrics import view
from runward._values.unsupported import unsupported
from runward.tune._base import StoredAsSettings
from runward.tune._space.description import cell_of
from runward.tune._space.domains import Grid, SampleFrom, as_seed, parse_space, pick
from runward.tune._space.hidden import refuse_hidden
from runward.tune._space.points import as_points, pin
from runward.tune._space.seeding import seeded_globals

__all__ = ["BasicVariantGenerator"]

MAX_COMPARED = 100_000
"""How far into a changed grid the cells of earlier trials are looked for."""


@unsupported(
    max_concurrent="use TuneConfig(max_concurrent_trials=...)",
    constant_grid_search="draw the random values yourself, and list them in a grid_search",
)
class BasicVariantGenerator(StoredAsSettings, SearchRule):
    """The default searcher: `num_samples` passes over the grid, with fresh draws for each trial.

    Each of `points_to_evaluate` fixes some values for one of the first passes. `random_state`
    takes the place of the sweep's seed.
    """

    _STORED = (
        "points_to_evaluate",
        "random_state",
        "param_space",
        "num_samples",
        "earlier_trials",
        "covered",
    )
    _is_independent = True

    def __init__(
        self,
        points_to_evaluate: Iterable[Mapping[str, Any]] | None = None,
        *,
        random_state: int | None = None,
    ) -> None:
        self._points_to_evaluate = as_points(points_to_evaluate)
        self._random_state = None if random_state is None else as_seed(random_state)
        self._param_space: Config = {}
        self._num_samples = 1
        self._earlier_trials = 0
        """The number of trials that the sweep had when its grid last changed."""
        self._covered: Sequence[int] = ()
        """Those trials' positions in the search. Without any, a trial's index is its position."""

    @property
    def _own_settings(self) -> Config:
        return {"points_to_evaluate": self._points_to_evaluate} if self._points_to_evaluate else {}

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        self._param_space, self._num_samples = space, num_samples
        self._earlier_trials, self._covered = 0, ()
        self._parse()
        for tree in self._passes:
            refuse_hidden(tree.container)
        return self._planned

    def _parse(self) -> None:
        whole = parse_space(self._param_space)
        pinned = [parse_space(pin(self._param_space, point)) for point in self._points_to_evaluate]
        self._passes = [*pinned, whole]  # The last one repeats.
        self._starts = [0, *accumulate(tree.cells for tree in pinned)]
        self._has_functions = any(
            isinstance(domain, SampleFrom) for tree in self._passes for _, domain in tree.walk()
        )

    @property
    def _planned(self) -> int | None:
        if self._num_samples == -1:
            return None
        repeats = max(self._num_samples - len(self._points_to_evaluate), 0)
        positions = self._starts[-1] + repeats * self._passes[-1].cells
        return positions - len(self._covered) + self._earlier_trials

    def _skip_covered(self, configs: Sequence[Metrics], planned: int | None) -> int | None:
        tree = self._passes[-1]
        if not any(isinstance(domain, Grid) for _, domain in tree.walk()):
            return self._planned
        self._seed = 0  # A grid is the same under any seed.
        left = Counter(cell_of(tree, config) for config in configs)
        covered: list[int] = []
        end = self._starts[-1] + tree.cells * len(configs)
        for position in range(min(self._planned or end, end, MAX_COMPARED + len(configs))):
            if len(covered) == len(configs):
                break
            cell = cell_of(tree, view(self._draw(position, position)))
            if left[cell]:
                left[cell] -= 1
                covered.append(position)
        if covered != list(range(len(configs))):
            self._earlier_trials, self._covered = len(configs), covered
        return self._planned

    def _start(self, seed: int, warn: Warn) -> None:
        self._parse()
        self._seed = seed if self._random_state is None else self._random_state

    def _suggest(self, index: int) -> Config | None:
        if self._planned is not None and index >= self._planned:
            return None
        free, covered = index - self._earlier_trials, self._covered
        return self._draw(
            free + bisect_right(range(len(covered)), free, key=lambda at: covered[at] - at), index
        )

    def _draw(self, position: int, index: int) -> Config:
        number = bisect_right(self._starts, position) - 1
        tree = self._passes[number]
        cell = (position - self._starts[number]) % tree.cells
        # Text is hashed into a seed, so neighbouring trials and sweeps draw unrelated numbers.
        rng = random.Random(f"{self._seed}/{index}")
        with seeded_globals(rng) if self._has_functions else nullcontext():
            config: Config = pick(tree, rng, cell)
        if self._has_functions:  # A `sample_from` function may have returned anything.
            refuse_hidden(config)
        return config
