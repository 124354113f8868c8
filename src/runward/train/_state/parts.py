"""The things that a `State` is given, behind one interface."""

import random
import re
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from runward._model.errors import UsageError
from runward.train._state import trees


class Part:
    """Anything with `state_dict()` and `load_state_dict()`."""

    is_sharded = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def get(self) -> Any:
        """The state, in which tensors are the live ones."""
        return self.value.state_dict()

    def set(self, saved: Any) -> None:
        self.value.load_state_dict(_on_devices_of(self.get(), saved))

    def settings(self) -> Any:
        """The share of the state in which a person may have changed a number."""
        return self.get()

    def misfit(self, saved: Any) -> str | None:
        """How the saved state differs from what this part can take."""
        return _other_shape(self.get(), saved)


class Module(Part):
    """A model. Its keys are those that it would have without DDP or `torch.compile`."""

    def __init__(self, value: nn.Module) -> None:
        while True:
            is_ddp = isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel)
            if (inner := value._modules.get("module" if is_ddp else "_orig_mod")) is None:
                break
            value = inner
        super().__init__(value)

    def get(self) -> Any:
        return self.value.state_dict(keep_vars=True)

    def set(self, saved: Any) -> None:
        self.value.load_state_dict(saved)

    def settings(self) -> Any:
        return {}

    def misfit(self, saved: Any) -> str | None:
        live = self.get()
        if not isinstance(saved, Mapping):
            return f"a {type(saved).__name__} was saved"
        if new := [key for key in live if key not in saved]:
            return f"{new[0]!r} was not saved"
        if gone := [key for key in saved if key not in live]:
            return f"it no longer has {gone[0]!r}"
        return _other_shape(live, saved)


class Optimizer(Part):
    def set(self, saved: Any) -> None:
        self.value.load_state_dict(saved)
        self.value._opt_called = True  # Or a schedule may warn that it is stepped first.

    def settings(self) -> Any:
        return {"param_groups": [group | {"params": ()} for group in self.value.param_groups]}

    def misfit(self, saved: Any) -> str | None:
        groups = self.value.param_groups
        then, now = ([len(g["params"]) for g in each] for each in (saved["param_groups"], groups))
        if then != now:
            return f"its groups have {now} parameters, and had {then}"
        lacking = groups[0].keys() - saved["param_groups"][0].keys() - {"initial_lr", "param_names"}
        return f"one that has no {min(lacking)!r} was saved" if lacking else None


class PartitionedOptimizer(Optimizer):
    """A `ZeroRedundancyOptimizer`. Each rank saves the optimizer of its own parameters."""

    def __init__(self, value: Any) -> None:
        super().__init__(value.optim)
        self._whole = value

    def get(self) -> Any:
        self._whole._sync_param_groups(self._whole.param_groups, self.value.param_groups)
        return super().get()

    def set(self, saved: Any) -> None:
        super().set(saved)
        self._whole._sync_param_groups(self.value.param_groups, self._whole.param_groups)


class Plain(Part):
    """A dict, list, set, deque, tensor or array, which is restored in place."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._arrays = list(_arrays_in(value, ()))
        """The tensors and arrays that it began with, for which the code may have other names."""
        self.was_replaced: list[int] = []
        """Those that others had taken the place of, by the time of the state to be restored."""

    def replaced(self) -> list[int]:
        arrays = enumerate(self._arrays)
        return [at for at, (keys, array) in arrays if _at(self.value, keys) is not array]

    def get(self) -> Any:
        return self.value

    def set(self, saved: Any) -> None:
        saved = _on_devices_of(self.value, saved)
        for keys, array in self._kept(saved):
            with torch.no_grad():
                array[...] = _at(saved, keys)
            if keys:
                _at(saved, keys[:-1])[keys[-1]] = array
        _refill(self.value, saved, set())

    def misfit(self, saved: Any) -> str | None:
        """What a container holds may grow, so only the arrays that stay must keep their shapes."""
        kind = torch.Tensor if isinstance(self.value, torch.Tensor) else type(self.value)
        if not isinstance(saved, dict if isinstance(self.value, dict) else kind):
            return f"it is a {kind.__name__}, and a {type(saved).__name__} was saved"
        kept = [("/".join(map(str, keys)), keys, array) for keys, array in self._kept(saved)]
        live = {path: array for path, _, array in kept}
        return _other_shape(live, {path: _at(saved, keys) for path, keys, _ in kept})

    def _kept(self, saved: Any) -> list[tuple[tuple[Any, ...], Any]]:
        kept = (each for at, each in enumerate(self._arrays) if at not in self.was_replaced)
        return [(keys, array) for keys, array in kept if _is_array(_at(saved, keys))]


class Generator(Part):
    """A random generator of the user's own: Python's, numpy's or torch's."""

    def get(self) -> Any:
        if isinstance(self.value, random.Random):
            return self.value.getstate()
        if hasattr(self.value, "bit_generator"):
            return self.value.bit_generator.state
        return self.value.get_state()

    def set(self, saved: Any) -> None:
        if isinstance(self.value, random.Random):
            self.value.setstate(saved)
        elif hasattr(self.value, "bit_generator"):
            self.value.bit_generator.state = saved
        else:
            self.value.set_state(saved)

    def settings(self) -> Any:
        """A number that differs with its seed."""
        leaves = [x.tolist() if hasattr(x, "tolist") else x for _, x in trees.leaves(self.get())]
        return {"seeded": zlib.crc32(repr(leaves).encode())}


class Gradients(Part):
    """The gradients that no optimizer has used yet, as in a loop that accumulates them itself."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__(parameters)
        self._used: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def note_used(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                self._used[id(parameter)] = weakref.ref(gradient), gradient._version

    def get(self) -> Any:
        gradients = ((at, each.grad) for at, each in enumerate(self.value) if self._is_new(each))
        own = ((at, _local(gradient)) for at, gradient in gradients)
        return {at: gradient for at, gradient in own if gradient.is_sparse or gradient.any()}

    def set(self, saved: Any) -> None:
        for at, parameter in enumerate(self.value):
            if at in saved and saved[at].is_sparse:
                parameter.grad = saved[at].to(parameter.device)
            elif at in saved:
                parameter.grad = torch.zeros_like(parameter)
                _local(parameter.grad).copy_(saved[at])

    def settings(self) -> Any:
        return {}

    def misfit(self, saved: Any) -> str | None:
        return _other_shape(dict(enumerate(map(_local, self.value))), saved) if saved else None

    def _is_new(self, parameter: torch.Tensor) -> bool:
        gradient: Any = parameter.grad
        if gradient is None:
            return False
        used, version = self._used.get(id(parameter), (None, 0))
        return used is None or gradient._version != version or used() is not gradient


def parts_of(name: str, value: Any) -> Iterator[tuple[str, Part]]:
    """A list or dict of models or the like gives a part for each, as in "models.0"."""
    if not re.fullmatch(r"\w[\w.]{0,99}", name):
        raise UsageError(f"the part {name!r} needs a name of letters, digits and underscores")
    if not _has_state(value) and any(_has_state(leaf) for _, leaf in trees.leaves(value)):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from parts_of(f"{name}.{key}", each)
    else:
        yield name, _kind_of(name, value)(value)


def parameters_of(part: Part) -> list[torch.Tensor]:
    if isinstance(part, Module):
        return list(part.value.parameters())
    if isinstance(part, Optimizer):
        return [each for group in part.value.param_groups for each in group["params"]]
    return []


def _kind_of(name: str, value: Any) -> type[Part]:
    if isinstance(value, nn.Module):
        return Module
    if isinstance(value, torch.optim.Optimizer):
        return PartitionedOptimizer if hasattr(value, "consolidate_state_dict") else Optimizer
    if _has_state(value):
        return Part
    if isinstance(value, dict) and value.keys() == {"state", "param_groups"}:
        raise UsageError(f"the part {name!r} must be the optimizer, and not its state_dict()")
    if isinstance(value, dict | list | set | deque) or _is_array(value):
        return Plain
    if isinstance(value, random.Random) or any(
        hasattr(value, x) for x in ("bit_generator", "set_state")
    ):
        return Generator
    advice = "put it in a dict, or give it state_dict() and load_state_dict()"
    if isinstance(value, torch.utils.data.DataLoader):
        advice = "leave it out, as batches() keeps the place in it"
    raise UsageError(
        f"the part {name!r}, a {type(value).__name__}, can't be restored in place: {advice}"
    )


def _has_state(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _arrays_in(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays_in(each, (*keys, key))
    elif _is_array(value):
        yield keys, value


def _at(value: Any, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        else:
            value = value[key] if isinstance(value, list) and key in range(len(value)) else None
    return value


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _other_shape(live: Any, saved: Any) -> str | None:
    """An empty tensor, like a lazy parameter, is one that has yet to get its shape."""
    shapes = {path: tuple(x.shape) for path, x in trees.leaves(saved) if hasattr(x, "shape")}
    for path, leaf in trees.leaves(live):
        is_known = path in shapes and not nn.parameter.is_lazy(leaf) and hasattr(leaf, "shape")
        if is_known and (shape := tuple(leaf.shape)) != shapes[path] and 0 not in shape:
            return f"{path or 'it'} has the shape {shape}, and had {shapes[path]}"
    return None


def _on_devices_of(live: Any, saved: Any) -> Any:
    devices = {path: x.device for path, x in trees.leaves(live) if isinstance(x, torch.Tensor)}
    devices = {path: device for path, device in devices.items() if device.type != "cpu"}
    if not devices:
        return saved
    return trees.mapped(
        saved, lambda path, x: x.to(devices[path]) if path in devices and hasattr(x, "to") else x
    )


def _refill(live: Any, saved: Any, seen: set[int]) -> Any:
    """Containers stay the same objects, as the code may have names for them."""
    kind = next((k for k in (dict, list, set, deque) if isinstance(live, k)), None)
    if kind is None or not isinstance(saved, kind) or id(live) in seen:
        return saved
    seen.add(id(live))
    if isinstance(saved, dict):
        items = {key: _refill(live.get(key), value, seen) for key, value in saved.items()}
        live.clear()
        live.update(items)
    elif isinstance(saved, list):
        live[:] = [*map(_refill, live, saved, [seen] * len(live)), *saved[len(live) :]]
    else:
        live.clear()
        (live.update if kind is set else live.extend)(saved)
    return live
