"""The settings of this machine."""

from dataclasses import dataclass
from typing import Literal

from runward._values.arguments import amount, one_of
from runward._values.unsupported import unsupported


@unsupported()
@dataclass(frozen=True, kw_only=True)
class Local:
    """This machine, within its CPU affinity and `CUDA_VISIBLE_DEVICES`. The default.

    Args:
        grace_period_s: How long a process has between SIGTERM and SIGKILL.
        start_method: "fork" starts workers from a process that has numpy and torch imported, and
            is the default on Linux. "spawn" gives each a new interpreter: use it if your code
            must set variables before those libraries load.
        snapshot: Run the project's source as it was at the start, whatever is edited later.
    """

    grace_period_s: float = 5.0
    start_method: Literal["fork", "spawn"] | None = None
    snapshot: bool = True

    def __post_init__(self) -> None:
        amount("grace_period_s", self.grace_period_s, allow_zero=True)
        one_of("start_method", self.start_method, "fork", "spawn", None)
        one_of("snapshot", self.snapshot, True, False)
