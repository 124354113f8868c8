"""A part's state at one moment, taken cheaply enough to do after every step.

Small tensors go into a pickle with all else. A large one is copied, or only referred to, with what
is needed to tell later whether it has changed.
"""

import ctypes
import io
import pickle
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from runward._store.code.pickling import Pickler

SMALL_BYTES = 16 * 1024
_SAMPLES, _COLUMNS = 32, 1021


class Large(NamedTuple):
    tensor: torch.Tensor
    is_bulk: bool
    """A parameter or the like, which is too costly to read or copy whole after every step."""
    summary: bytes = b""
    version: int | None = None
    """Set while `tensor` is the live one."""


class Capture:
    """One part's state. It refers to the live tensors until `copy` has been called."""

    def __init__(
        self, tree: Any, is_bulk: Callable[[torch.Tensor], bool], is_sampled: bool
    ) -> None:
        """With `is_sampled`, `digest` covers only a sample of each bulk tensor."""
        file = io.BytesIO()
        pickler = _Splitter(file, SMALL_BYTES)
        pickler.dump(tree)
        self._pickled, self._large = file.getvalue(), []
        self.digest, self.size = zlib.crc32(self._pickled), len(self._pickled)
        for live in pickler.large:
            bulk, tensor = is_bulk(live), live.detach()
            summary = _sample(tensor) if bulk and is_sampled else _checksum(tensor)
            self._large.append(Large(tensor, bulk, summary, tensor._version))
            self.digest, self.size = zlib.crc32(summary, self.digest), self.size + tensor.nbytes

    @property
    def is_on_cpu(self) -> bool:
        return all(large.tensor.is_cpu for large in self._large)

    @property
    def is_copy(self) -> bool:
        return all(large.version is None for large in self._large)

    def copy(self, *, bulk: bool = True) -> "Capture":
        """Copy the large tensors to the CPU. Tied weights stay one tensor."""
        copies: dict[object, torch.Tensor] = {}
        for at, large in enumerate(self._large):
            if large.version is not None and (bulk or not large.is_bulk):
                tensor = large.tensor
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if key not in copies:
                    copies[key] = tensor.to("cpu", copy=True)
                self._large[at] = Large(copies[key], large.is_bulk)
        return self

    def is_unchanged(self) -> bool:
        """For a sampled capture. Writing through `.data` leaves a tensor's version as it was."""
        return all(
            version is None or (tensor._version == version and _sample(tensor) == summary)
            for tensor, _, summary, version in self._large
        )

    def tree(self) -> Any:
        return _Joiner(self._pickled, lambda at: self._large[at].tensor).load()

    def whole(self) -> bytes:
        """A pickle that has every tensor in it."""
        if not self._large:
            return self._pickled
        file = io.BytesIO()
        _Splitter(file, self.size).dump(self.tree())
        return file.getvalue()


class _Splitter(Pickler):
    """Pickles small tensors as their bytes, and lists the others in `large`."""

    def __init__(self, file: io.BytesIO, most_bytes: int) -> None:
        super().__init__(file)
        self._most_bytes = most_bytes
        self.large: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _small or value is _large:
            return NotImplemented
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or value.layout is not torch.strided or value.is_quantized or value.is_meta:
            return super().reducer_override(value)
        if value.is_cpu and value.nbytes <= self._most_bytes and value.is_contiguous():
            data = ctypes.string_at(value.resolve_conj().data_ptr(), value.nbytes)
            return _small, (data, value.dtype, tuple(value.shape))
        self.large.append(value)
        return _large, (len(self.large) - 1,)


class _Joiner(pickle.Unpickler):
    def __init__(self, pickled: bytes, large: Callable[[int], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._large = large

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._large if found is _large else found


def _small(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _large(at: int) -> None:
    """Stands in a pickle for a tensor that was left out."""


def _sample(tensor: torch.Tensor) -> bytes:
    """Evenly spaced words of a tensor's memory. Doing this with torch takes five times as long."""
    storage = tensor.untyped_storage()
    start = tensor.storage_offset() * tensor.itemsize
    words = min(tensor.nbytes, storage.nbytes() - start) // 4
    if not tensor.is_cpu or words < _SAMPLES:
        return _checksum(tensor)
    memory = (ctypes.c_uint32 * words).from_address(storage.data_ptr() + start)
    return memoryview(memory)[:: words // _SAMPLES | 1].tobytes()


def _checksum(tensor: torch.Tensor) -> bytes:
    """The sums of a table's rows and of its columns, so that a value's place counts too."""
    raw = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)
    words = raw.view(torch.int32) if raw.numel() % 4 == raw.storage_offset() % 4 == 0 else raw
    rows = words.numel() // _COLUMNS
    table, rest = words[: rows * _COLUMNS].view(rows, _COLUMNS), words[rows * _COLUMNS :].int()
    sums = torch.cat([table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), rest]).cpu()
    return ctypes.string_at(sums.data_ptr(), sums.nbytes)
