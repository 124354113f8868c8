"""Which trials, and which configs, made the weights that a cloned trial has."""

import math

from runward._core.tree import Runs
from runward._model.data import Data
from runward._model.reports import Metrics


class Stage(Data, frozen=True):
    """A stretch of training under one config."""

    trial: str
    first_report: int
    config: Metrics


def lineage(trials: Runs, name: str) -> list[Stage]:
    """Oldest first. A trial that was never cloned has one stage."""
    stages, config, until = [], trials[name].spec.config or {}, math.inf
    while turns := trials[name].turns:
        if (clone := next((c for c in reversed(turns.clones) if c.attempt <= until), None)) is None:
            break
        is_untried = until == math.inf and trials[name].spec != trials[name].next_spec
        if not is_untried:
            stages.append(Stage(name, clone.turn.row.report + 1, clone.mutated.config))
        name, until, config = clone.donor, clone.turn.row.attempt, clone.inherited.config
    return [Stage(name, 1, config), *reversed(stages)]
