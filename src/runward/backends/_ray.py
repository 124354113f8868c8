"""The settings of a Ray cluster."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from runward._core.pool.placement import MAX_PROCESSES
from runward._values.arguments import filled, one_of, optional, whole
from runward._values.unsupported import unsupported
from runward.backends._local import Local


@unsupported(runtime_env="give it to ray.init(), before fit()")
@dataclass(frozen=True)
class Ray:
    """A Ray cluster. It needs the extra `ray`, and runward on every node.

    Args:
        address: By default, the cluster that `ray.init` has joined or `RAY_ADDRESS` names, or else
            a new one on this machine.
        workers_per_node: Give each node exactly this many of a group. By default Ray packs them.
        snapshot: Run the project's source as it was at the start, whatever is edited later.
        grace_period_s: As for `Local`.
        start_method: As for `Local`.
    """

    address: str | None = None
    _: KW_ONLY
    workers_per_node: int | None = None
    snapshot: bool = True
    grace_period_s: float = 5.0
    start_method: Literal["fork", "spawn"] | None = None

    def __post_init__(self) -> None:
        optional(filled, "address", self.address)
        optional(whole, "workers_per_node", self.workers_per_node, 1, MAX_PROCESSES)
        one_of("snapshot", self.snapshot, True, False)
        Local(grace_period_s=self.grace_period_s, start_method=self.start_method)
