"""What a loader needs when a dataset of ours stands in for the user's."""

from collections.abc import Callable
from typing import Any

from torch.utils import data


def init_worker(dataset: Any, init: Callable[[int], None] | None, worker: int) -> None:
    """The user's code finds its own dataset in `get_worker_info()`, which is frozen."""
    object.__setattr__(data.get_worker_info(), "dataset", dataset)
    if init is not None:
        init(worker)


def as_it_is(batch: Any) -> Any:
    return batch
