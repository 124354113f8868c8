"""What a clean-up is about to delete."""

from typing import Literal

from runward._model.data import Data

Keep = frozenset[str] | None
"""Which of "best" and "last" stay of a run's checkpoints. With None, the run itself goes."""


class Extent(Data, frozen=True):
    """How much would go. The count is of checkpoints, unless it is project copies that go."""

    what: Literal["run", "checkpoints", "mirror", "remains", "copies"]
    count: int = 0
    freed_bytes: int = 0
    at_url: int = 0
    """So many of the checkpoints are at a URL. Their bytes are not counted."""
    foreign_url: str | None = None
    """The run's URL, if what this machine finds there is not the run's. It is left alone."""

    @property
    def is_empty(self) -> bool:
        return self.what in ("checkpoints", "copies") and not self.count
