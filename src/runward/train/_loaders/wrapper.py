"""Loaders that stand in front of the user's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


class Wrapper:
    """A loader that forwards attribute lookups to the loader inside it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look for their hooks here, on an instance that is still empty.
        if name == "_loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def inner(self) -> Any:
        return self._loader

    def __len__(self) -> int:
        return len(self._loader)


class OnDevice(Wrapper):
    """A loader that moves each batch to a device."""

    def __init__(self, loader: Any, device: torch.device, non_blocking: bool) -> None:
        super().__init__(loader)
        self._device, self._non_blocking = device, non_blocking

    def __iter__(self) -> Iterator[Any]:
        return map(self.move, self._loader)

    def move(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(self._device, non_blocking=self._non_blocking)
        if hasattr(batch, "to"):
            return batch.to(self._device)
        if isinstance(batch, Mapping):
            return {key: self.move(item) for key, item in batch.items()}
        if isinstance(batch, list | tuple):
            return getattr(batch, "_make", type(batch))(map(self.move, batch))
        return batch
