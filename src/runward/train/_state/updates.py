"""Watching the optimizers of a `State`, and making their gradients the whole group's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from runward._model.errors import UsageError
from runward.train._state import parts
from runward.train._state.ddp import Replicas, settle_buckets
from runward.train._state.group import Group
from runward.train._state.schedules import is_schedule

_hooks: list[Any] = []


class Updates:
    """The parameters of the parts, and what has been done to them in the present step."""

    def __init__(self, found: dict[str, parts.Part], group: Group) -> None:
        self._size, self._tell, self._parts = group.size, group.tell, list(found.values())
        owned = {id(x): x for part in self._parts for x in parts.parameters_of(part)}
        self._ids, self.parameters = owned.keys(), list(owned.values())
        self._sharded = {id(x) for p in self._parts if p.is_sharded for x in parts.parameters_of(p)}
        self.gradients, self._replicas = parts.Gradients(self.parameters), Replicas([])
        self.has_optimizer = any(isinstance(part, parts.Optimizer) for part in self._parts)
        self.has_stepped = self.is_stepping = self.is_accumulating = False
        self.before_update: Callable[[], None] = lambda: None
        while _hooks:  # Outside a worker, as in a notebook, one `State` may follow another.
            _hooks.pop().remove()
        _hooks.append(register_optimizer_step_pre_hook(self._before_step))
        _hooks.append(register_optimizer_step_post_hook(self._after_step))

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    def is_replicated(self, part: parts.Part) -> bool:
        """Whether DDP keeps the part the same on every rank, or there is only one."""
        own = [each for each in parts.parameters_of(part) if each.requires_grad]
        return bool(own) and (self._size == 1 or self._replicas.managed >= set(map(id, own)))

    def begin_loop(self, *, is_resumed: bool, accumulates: bool) -> None:
        """The model may have been wrapped since the `State` was made."""
        if self._size > 1:
            self._replicas = Replicas(self.parameters)
        for ddp in self._replicas.wrappers:
            settle_buckets(ddp)
            ddp.require_forward_param_sync &= not is_resumed  # The buffers are as they were.
        if accumulates and not self.parameters:
            raise UsageError("steps() averages gradients, so State needs the model as a part")
        is_joined = self._replicas.wrappers or (self._sharded and dist.is_initialized())
        if accumulates and self._size > 1 and not is_joined:
            raise UsageError("each rank would train alone: pass the model through prepare_model()")

    def share_buffers(self) -> None:
        self._replicas.share_buffers()

    @contextmanager
    def accumulating(self, micro_batches: int) -> Iterator[None]:
        with self._replicas.accumulating():
            yield
        with torch.no_grad():
            self._replicas.average(self.parameters, micro_batches, self._size, self._sharded)
        self.is_accumulating = False

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if not self._is_ours(optimizer):
            return
        if self.is_accumulating:
            raise UsageError(
                "the gradient is not whole until `for batch in step` has run to its end. "
                "Call optimizer.step() after that loop"
            )
        self.share_buffers()
        self.before_update()
        self.is_stepping = True

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._is_ours(optimizer):
            self.is_stepping, self.has_stepped = False, True
            for group in optimizer.param_groups:
                self.gradients.note_used(group["params"])
            self._check_is_part(optimizer)

    def _check_is_part(self, optimizer: Any) -> None:
        """A part of some other kind may wrap the optimizer, or be its schedule."""
        if any(type(part) is parts.Part and not is_schedule(part) for part in self._parts):
            return
        if optimizer.state and not self.has_optimizer:
            self._tell("the optimizer is no part of State, so a restart would reset it")
        if "initial_lr" in optimizer.param_groups[0] and not any(map(is_schedule, self._parts)):
            self._tell("the optimizer's schedule is no part of State, so a restart would reset it")

    def _is_ours(self, optimizer: Any) -> bool:
        return any(id(x) in self._ids for group in optimizer.param_groups for x in group["params"])
