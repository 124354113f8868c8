"""Small exchanges between ranks, with no framework. Every rank must make the same calls."""

import pickle
from typing import TypeVar

from runward._core.group.messages import Op
from runward._model.errors import UsageError
from runward._store.code.pickling import dumps
from runward._worker.session import current

__all__ = ["all_gather", "barrier", "broadcast_from_rank_zero"]

_T = TypeVar("_T")
_MAX_BYTES = 1024**3


def barrier() -> None:
    """Wait until every rank is here."""
    current(Op.BARRIER).join(Op.BARRIER)


def broadcast_from_rank_zero(data: _T) -> _T:
    """Rank 0's `data`, on every rank. What the others pass is ignored."""
    session = current(Op.BROADCAST)
    answer = session.join(Op.BROADCAST, _dump(data) if session.rank == 0 else None)
    return data if session.rank == 0 else pickle.loads(answer.values[0])


def all_gather(data: _T) -> list[_T]:
    """Every rank's `data`, in the order of the ranks."""
    answer = current(Op.ALL_GATHER).join(Op.ALL_GATHER, _dump(data))
    return [pickle.loads(value) for value in answer.values]


def _dump(data: object) -> bytes:
    pickled = dumps(data)
    if len(pickled) > _MAX_BYTES:
        raise UsageError("a collective takes 1 GiB at most: use torch.distributed, or a file")
    return pickled
