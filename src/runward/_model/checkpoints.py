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


class SaveKind(StrEnum):
    """How a checkpoint came about in a run that has a `State`."""

    AUTOMATIC = "automatic"
    """It is no report, and is kept only while the run would go on from it."""
    REPORTED = "reported"
    ASIDE = "aside"
    """It was reported outside a loop, or within a step, so the run can't go on from it."""
    OWN = "own"
    """It has the user's own files."""


class StateSave(Data, frozen=True):
    """What a `State` says of a checkpoint."""

    kind: SaveKind
    step: int
    is_suspect: bool = False
    """Its weights are not finite, or it was rescued after a hardware fault."""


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
    state: StateSave | None = None

    @property
    def is_automatic(self) -> bool:
        return self.state is not None and self.state.kind is SaveKind.AUTOMATIC

    @property
    def is_resumable(self) -> bool:
        return self.state is None or self.state.kind in (SaveKind.AUTOMATIC, SaveKind.REPORTED)

    @property
    def is_suspect(self) -> bool:
        return self.state is not None and self.state.is_suspect

    def is_fallback_for(self, later: "Manifest") -> bool:
        return later.is_suspect and not self.is_suspect


class KeptCheckpoint(msgspec.Struct, omit_defaults=True):
    manifest: Manifest
    status: CheckpointStatus
    committed_at: float
    validated: Metrics = {}
    line: int = 0
    """Shared by checkpoints that follow from each other. It is the index of the first of them."""
    generation: int = 0
    """How often its trial had been cloned."""
    is_fallback: bool = False
    """It is the last sound checkpoint before a suspect one."""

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
