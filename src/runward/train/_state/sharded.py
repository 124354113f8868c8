"""Parts whose tensors are spread over the ranks. Those tensors go through torch's own checkpoints.

The rest of such a part is saved like any other, with `MARK` where each of them was.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from runward._model.errors import UsageError
from runward.train._state import parts, trees

FOLDER = "shards"
MARK = f"in {FOLDER}/"


def is_shard(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and any(
        hasattr(type(value), name) for name in ("full_tensor", "local_shards")
    )


def adapted(found: dict[str, parts.Part]) -> dict[str, parts.Part]:
    """Mark the parts that are sharded, and give FSDP's models and optimizers their own kinds."""
    modules = {name: part for name, part in found.items() if isinstance(part, parts.Module)}
    models = {
        name: _Module(part.value) for name, part in modules.items() if _has_shards(part.value)
    }
    result = found | models
    for name, part in found.items():
        if isinstance(part, parts.Optimizer):
            own = set(map(id, parts.parameters_of(part)))
            for model in models.values():
                if own & (theirs := set(map(id, model.value.parameters()))):
                    if own - theirs:
                        raise UsageError(f"the part {name!r} must keep to one sharded model")
                    result[name] = _Optimizer(part.value, model.value)
        elif name not in modules and models:
            part.is_sharded = any(is_shard(leaf) for _, leaf in trees.leaves(part.get()))
    return result


class _Module(parts.Module):
    is_sharded = True

    def get(self) -> Any:
        with _helpers() as helpers:
            return helpers.get_model_state_dict(self.value)

    def set(self, saved: Any) -> None:
        with _helpers() as helpers:
            helpers.set_model_state_dict(self.value, saved)


class _Optimizer(parts.Optimizer):
    """torch's helpers give an optimizer that has no state some, by a step with no gradient."""

    is_sharded = True

    def __init__(self, value: Any, model: torch.nn.Module) -> None:
        super().__init__(value)
        self._model = model

    def get(self) -> Any:
        return self.template() if self.value.state else self.value.state_dict()

    def template(self) -> Any:
        with _helpers() as helpers:
            return helpers.get_optimizer_state_dict(self._model, self.value)

    def set(self, saved: Any) -> None:
        self.value.state.clear()
        if not saved["state"]:
            super().set(saved)
            return
        with _helpers() as helpers:
            options = helpers.StateDictOptions(strict=False)
            helpers.set_optimizer_state_dict(self._model, self.value, saved, options=options)

    def misfit(self, saved: Any) -> str | None:
        """FSDP1 flattens its parameters, so only their model can tell."""
        return None


def split(name: str, tree: Any, shards: dict[str, Any]) -> Any:
    """Return the tree without its sharded tensors, which are added to `shards`."""

    def take(path: str, leaf: Any) -> Any:
        if not is_shard(leaf):
            return leaf
        shards[f"{name}/{path}"] = leaf
        return MARK

    return trees.mapped(tree, take)


def copied(shards: dict[str, Any]) -> dict[str, Any]:
    with _helpers():
        return {key: shard.detach().clone().cpu() for key, shard in shards.items()}


def local_tensors(shards: dict[str, Any]) -> list[torch.Tensor]:
    with _helpers():
        own = (
            [x.to_local()] if hasattr(x, "to_local") else x.local_shards() for x in shards.values()
        )
        return [getattr(each, "tensor", each) for tensors in own for each in tensors]


def gathered(shards: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The whole tensors, on rank 0's CPU. The other ranks get none."""
    from torch.distributed._state_dict_utils import _gather_state_dict

    with _helpers(), torch.no_grad():
        return dict(_gather_state_dict(shards, cpu_offload=True, ranks_only=(0,)))


def write(shards: dict[str, Any], folder: Path) -> None:
    """Each rank writes to its own folder, and the commit joins them."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(folder / FOLDER, sync_files=False)
    dcp.save(shards, storage_writer=writer, process_group=side_group())


def read(name: str, part: parts.Part, saved: Any, folder: Path) -> Any:
    """Return the saved tree with this rank's shards in it, however many ranks wrote them."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(folder / FOLDER)
    stored = reader.read_metadata().state_dict_metadata
    keys = [key for key in stored if key.startswith(f"{name}/")]
    if not keys:
        return saved
    tree = part.template() if isinstance(part, _Optimizer) else part.get()
    live, shards = {f"{name}/{path}": leaf for path, leaf in trees.leaves(tree)}, {}
    with _helpers():
        for key in keys:
            path, then = key.partition("/")[2], tuple(stored[key].size)
            if key not in live:
                raise ValueError(f"it no longer has {path!r}")
            if (now := tuple(live[key].size())) != then:
                raise ValueError(f"{path} has the shape {now}, and had {then}")
            shards[key] = live[key].detach().clone()
        dcp.load(shards, storage_reader=reader, no_dist=True)
    return trees.mapped(saved, lambda path, leaf: shards.get(f"{name}/{path}", leaf))


@cache
def side_group() -> Any:
    """The thread that writes must not share a process group with training."""
    return dist.new_group(backend="gloo")


def _has_shards(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in module.modules()):
        return True
    return any(map(is_shard, module.parameters()))


@contextmanager
def _helpers() -> Iterator[Any]:
    """torch warns of its own use of ShardedTensor, some 30 times a save."""
    from torch.distributed.checkpoint import state_dict

    warnings.filterwarnings("ignore", "Please use DTensor instead")
    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to load")
    yield state_dict
