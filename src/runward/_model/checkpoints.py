"""What is known of a checkpoint."""

from enum import StrEnum

import msgspec

from runward._model.data import Data
from runward._model.reports import Metrics, Row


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


class KeptCheckpoint(msgspec.Struct, omit_defaults=True):
    manifest: Manifest
    status: CheckpointStatus
    committed_at: float
    validated: Metrics = {}
    line: int = 0
    """Shared by checkpoints that follow from each other. It is the index of the first of them."""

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
