"""Where training stands. This is a checkpoint's `state.json`."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from runward._model.errors import UsageError

FILE = "state.json"
FORMAT = 1


@dataclass
class Progress:
    seed: int
    step: int = 0
    epoch: int = 0
    """It stays as it is after an epoch's last step, until the loop has found that epoch's end."""

    batch: int = 0
    """How many of the loader's batches this epoch has used."""
    batch_items: int = 1
    """How far each of them moves through the epoch's order."""
    data: str = ""
    """The dataset's type and length."""
    order: int | None = None
    """The seed of this epoch's order."""

    loop: str = ""
    """Where the last loop is in the code."""
    limits: list[int | None] = field(default_factory=list)
    """Its `epochs` and `max_steps`."""
    earlier_loops: list[str] = field(default_factory=list)
    is_left: bool = False
    """It was left with `break`."""
    reports_after: int | None = None
    """For a checkpoint that was reported after its end, the reports since then."""
    reports_end_steps: bool | None = None
    """Whether the parts stay as they are from `state.report()` to the next step, once known."""

    workers: int = 1
    experiment: str = ""
    """A digest of the config and the arguments."""
    parts: list[str] = field(default_factory=list)
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each part's numbers, as the code had made them."""
    is_finite: bool = True

    def copy(self) -> "Progress":
        """The lists and dicts are shared, so they are only ever replaced."""
        return Progress(**vars(self))

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps({"format": FORMAT} | dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        fields = json.loads((folder / FILE).read_bytes())
        if fields.pop("format", None) != FORMAT:
            raise UsageError(f"{folder / FILE} is not in a format that this runward can read")
        return cls(**fields)
