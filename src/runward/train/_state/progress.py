"""Where training stands. This is a checkpoint's `state.json`."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from runward._model.errors import UsageError

FILE = "state.json"
FORMAT = 1

Limits = list[int | None]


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
    micro_batches: int | None = None
    data: str = ""
    """The dataset's type and length."""
    order: int | None = None
    """The seed of this epoch's order."""
    new_seeds: list[list[int]] = field(default_factory=list)
    """Each seed that has been given since that was drawn, after the count of items used by then."""

    limits: Limits = field(default_factory=list)
    """The `epochs` and `max_steps` of the present loop. A run goes on only from within one."""
    is_left: bool = False
    """That loop has been left with `break`."""
    is_first_loop: bool = True
    left_before: list[Limits] = field(default_factory=list)
    """The earlier loops that were left with `break`."""
    first_reports: int = 0
    """How many reports came before the first loop."""
    reports_end_steps: bool | None = None
    """Whether the parts stay as they are from `state.report()` to the next step, once known."""

    workers: int = 1
    experiment: str = ""
    """A digest of the config and the arguments."""
    parts: list[str] = field(default_factory=list)
    settings: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each part's numbers, as the code had made them."""
    is_finite: bool = True

    def is_at(self, limits: Limits) -> bool:
        counts = zip((self.epoch, self.step), limits, strict=True)
        return any(most is not None and count >= most for count, most in counts)

    def change_seed(self, seed: int) -> None:
        """What this epoch has used stays used, so the seed applies to the rest of it."""
        self.seed = seed
        if self.batch:
            self.new_seeds = [*self.new_seeds, [self.batch * self.batch_items, seed]]
        else:
            self.order = None

    def enter_loop(self, limits: Limits, reports: int) -> None:
        if not self.limits:
            self.first_reports = reports
        if self.is_left:
            self.left_before = [*self.left_before, self.limits]
        self.is_first_loop, self.limits, self.is_left = not self.limits, limits, False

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
