"""A trial as the user's scheduler, callback or name creator sees it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from runward.train import Checkpoint

__all__ = ["Trial"]


@dataclass(eq=False)
class Trial:
    """One trial of a sweep. Changing its attributes changes nothing in the sweep.

    Attributes:
        trial_id: Its name, such as "trial_00003". That is also its `str`.
        status: PENDING, RUNNING, PAUSED, TERMINATED or ERROR, which are constants of this class.
        last_result: The metrics of its last report, with its `config` and `trial_id`.
        trainable_name: For a name creator, the name of the function, class or script.
        path: For a callback, the trial's folder.
        checkpoint: For a callback, the last that it has heard of.
    """

    PENDING: ClassVar[str] = "PENDING"
    RUNNING: ClassVar[str] = "RUNNING"
    PAUSED: ClassVar[str] = "PAUSED"
    TERMINATED: ClassVar[str] = "TERMINATED"
    ERROR: ClassVar[str] = "ERROR"

    trial_id: str
    config: dict[str, Any] = field(repr=False)
    status: str = "PENDING"
    last_result: dict[str, Any] = field(default_factory=dict, repr=False)
    trainable_name: str = field(default="", repr=False)
    path: str | None = field(default=None, repr=False)
    checkpoint: Checkpoint | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.trial_id

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def _result(self, metrics: Any) -> dict[str, Any]:
        """Note a report, and give it in the form that Ray's hooks expect."""
        self.last_result = {"config": self.config, "trial_id": self.trial_id, **metrics}
        return self.last_result
