"""The ranks that train together: a run's workers, or processes that runward has not started."""

import sys
from typing import Any

import torch.distributed as dist

from runward._worker.session import Session, current, is_worker
from runward.train.collective import all_gather


class Group:
    def __init__(self) -> None:
        self.session: Session | None = current("State") if is_worker() else None
        self.rank, self.size, self._told = 0, 1, set[str]()
        if self.session:
            self.rank, self.size = self.session.rank, self.session.size
        elif dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.sizes = self.session.launch.spec.sizes if self.session else range(0)
        self.is_elastic = len(self.sizes) > 1

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        if self.session:
            return all_gather(value)
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def tell(self, text: str, *, by_any: bool = False) -> None:
        """Print a note once."""
        if (self.rank == 0 or by_any) and text not in self._told:
            self._told.add(text)
            print(f"runward: {text}", file=sys.stderr, flush=True)
