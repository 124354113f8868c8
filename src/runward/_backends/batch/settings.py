"""The settings of the batch backend, as a run's spec stores them."""

import msgspec

from runward._model.data import Data
from runward._model.spec import ClusterSpec, JobSpec, Spec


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


def settings_of(spec: Spec) -> BatchSettings | None:
    """Those with which a run submits jobs that can host its controller, if it does."""
    stored = (
        spec.follow_up if isinstance(spec, JobSpec) else spec.training and spec.training.backend
    )
    if not (isinstance(stored, dict) and stored["type"] == "batch"):
        return None
    return msgspec.convert(stored, BatchSettings)


def token_of(spec: Spec) -> str:
    """What tells a run from any other that has had its name."""
    return spec.token if isinstance(spec, JobSpec) else spec.training.token if spec.training else ""
