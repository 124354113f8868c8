"""The settings of the batch backend, as a run's spec stores them."""

from runward._model.data import Data
from runward._model.spec import ClusterSpec


class BatchSettings(Data, frozen=True, kw_only=True, tag="batch"):
    cluster: ClusterSpec
    python: str
    max_jobs: int
    warning_s: float
    settings: dict[str, int | str] = {}
    """Fields of `schedulers.Request`."""
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    workers_per_node: int | None = None
    validation_jobs: bool = True
    interface: str | None = None
    controllers_in_jobs: bool = True
