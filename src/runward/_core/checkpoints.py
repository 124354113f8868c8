"""What is known of a checkpoint, and which checkpoints are kept."""

from collections.abc import Iterable
from enum import StrEnum

import msgspec

from runward._core.data import Data
from runward._core.metrics import Metrics, Row, score
from runward._core.spec import Objective, Retention


class CheckpointStatus(StrEnum):
    """Where a committed checkpoint stands with validation."""

    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_FAILED = "VALIDATION_FAILED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"


class ValidationRequest(Data, frozen=True):
    kwargs: bytes | None = None
    """Pickled. Only the validation's own process opens it."""
    timeout_s: float | None = None


class Manifest(Data, frozen=True):
    """A checkpoint exists once this is on disk."""

    index: int
    name: str
    location: str
    """Relative to the run's folder, or a URL."""
    row: Row
    """The report that carried it."""
    validation: ValidationRequest | None = None
    inventoried: bool = False
    """Its files are listed in an inventory. If not, all that its folder holds counts as its own."""


class Kept(msgspec.Struct, omit_defaults=True):
    manifest: Manifest
    status: CheckpointStatus
    committed_at: float
    validated: Metrics = {}

    @property
    def metrics(self) -> Metrics:
        return self.manifest.row.metrics | self.validated

    @property
    def is_pending(self) -> bool:
        return self.status is CheckpointStatus.PENDING_VALIDATION

    @property
    def has_failed(self) -> bool:
        return self.status in (
            CheckpointStatus.VALIDATION_FAILED,
            CheckpointStatus.VALIDATION_TIMEOUT,
        )

    def score(self, objective: Objective | None) -> float | None:
        return score(self.metrics, objective.metric, objective.mode) if objective else None


def worst_first(checkpoints: Iterable[Kept], objective: Objective | None) -> list[Kept]:
    """Any score beats none, NaN included. Then no failed validation; then the newer."""

    def merit(kept: Kept) -> tuple[bool, float, bool, int]:
        value = kept.score(objective)
        return value is not None, value or 0.0, not kept.has_failed, kept.manifest.index

    return sorted(checkpoints, key=merit)


def best(checkpoints: Iterable[Kept], objective: Objective | None) -> Kept | None:
    scored = [kept for kept in checkpoints if kept.score(objective) is not None]
    return worst_first(scored, objective)[-1] if scored else None


def surplus(checkpoints: Iterable[Kept], retention: Retention) -> list[Kept]:
    """Those to delete: all but the best k, the latest, and any that await validation.

    One that awaits validation doesn't count among the k, so it never displaces a known good one,
    and what is left in the end doesn't depend on the order in which validations settle.
    """
    if retention.keep is None:
        return []
    in_order = list(checkpoints)
    ranked = worst_first((kept for kept in in_order if not kept.is_pending), retention.objective)
    spared = [*in_order[-1:], best((k for k in ranked if k.validated), retention.ranked_on)]
    return [kept for kept in ranked[: -retention.keep] if kept not in spared]
