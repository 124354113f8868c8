"""What is known of a checkpoint, and which checkpoints are kept."""

from collections.abc import Iterable, Sequence

from runward._model.checkpoints import KeptCheckpoint
from runward._model.spec import Objective, RetentionPolicy
from runward._values.metrics import number, score


def _scores(
    checkpoints: Sequence[KeptCheckpoint], objective: Objective | None
) -> list[float | None]:
    """A metric that validation returns counts only as validation returned it."""
    if objective is None:
        return [None] * len(checkpoints)
    metric, mode = objective.metric, objective.mode
    is_validated = any(number(kept.validated, metric) is not None for kept in checkpoints)
    return [score(k.validated if is_validated else k.metrics, metric, mode) for k in checkpoints]


def worst_first(
    checkpoints: Iterable[KeptCheckpoint], objective: Objective | None
) -> list[KeptCheckpoint]:
    """Any score beats none, NaN included. Then no failed validation; then the newer."""
    listed = list(checkpoints)

    def merit(
        pair: tuple[KeptCheckpoint, float | None],
    ) -> tuple[bool, float, bool, float, bool, int]:
        kept, value = pair
        # Those that validation left with no score keep the order that they had before any had one.
        reported = _scores([kept], objective)[0] if value is None else None
        scored = (value is not None, value or 0.0, reported is not None, reported or 0.0)
        return *scored, not kept.has_failed, kept.manifest.index

    return [
        kept for kept, _ in sorted(zip(listed, _scores(listed, objective), strict=True), key=merit)
    ]


def best(
    checkpoints: Iterable[KeptCheckpoint], objective: Objective | None
) -> KeptCheckpoint | None:
    listed = list(checkpoints)
    scores = zip(listed, _scores(listed, objective), strict=True)
    scored = [kept for kept, value in scores if value is not None]
    return worst_first(scored, objective)[-1] if scored else None


def surplus(
    checkpoints: Iterable[KeptCheckpoint], retention: RetentionPolicy
) -> list[KeptCheckpoint]:
    """Those to delete: all but the best k, the latest, and any that await validation.

    An earlier line keeps its own latest and best, since no later checkpoint follows from them.
    One that awaits validation doesn't count among the k, so it never displaces a known good one,
    and what is left in the end doesn't depend on the order in which validations settle.
    """
    if retention.keep is None:
        return []
    in_order = list(checkpoints)
    ranked = worst_first((kept for kept in in_order if not kept.is_pending), retention.objective)
    spared: list[KeptCheckpoint | None] = []
    for line, latest in {kept.line: kept for kept in in_order}.items():
        own = [kept for kept in ranked if kept.line == line]
        spared += [latest, best((kept for kept in own if kept.validated), retention.ranked_on)]
        if line != in_order[-1].line:
            spared.append(best(own, retention.objective))
    return [kept for kept in ranked[: -retention.keep] if kept not in spared]
