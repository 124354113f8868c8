"""Comparing a stream's items across processes, and sending them there."""

import hashlib
import io
import pickle
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from runward._model.errors import UsageError


def cannot_divide(reason: str) -> UsageError:
    return UsageError(
        f"there is no telling whether this IterableDataset shards itself: {reason}. Have it yield "
        "only the share of its rank (train.get_context()) and of its loader worker "
        "(torch.utils.data.get_worker_info()), and pass add_dist_sampler=False"
    )


class Fingerprint(pickle.Pickler):
    """A hash of an item's pickle. Equal items have the same `digest` in every process."""

    def __init__(self, item: object) -> None:
        self._hash, self.size = hashlib.sha1(usedforsecurity=False), 0
        super().__init__(self, protocol=5)
        self.fast = True  # Equal parts then read the same, whether or not they are one object.
        try:
            self.dump(item)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise cannot_divide(f"its items can't be compared ({error})") from None
        self.digest = self._hash.digest()

    def write(self, part: Any) -> None:
        raw = pickle.PickleBuffer(part).raw()
        self._hash.update(raw)
        self.size += len(raw)

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
            raw = dense.view(-1).view(torch.uint8).numpy()
            return str(value.dtype), *value.shape, pickle.PickleBuffer(raw)
        if isinstance(value, set | frozenset):
            return sorted(Fingerprint(member).digest for member in value)
        return value.__qualname__ if isinstance(value, type | FunctionType) else None


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):  # A view would take all of its storage along.
            return value.clone().__reduce_ex__(5)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    file = io.BytesIO()
    _Packer(file, protocol=5).dump(value)
    return file.getvalue()
