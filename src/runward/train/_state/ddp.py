"""Making DistributedDataParallel give the same bits in a resumed run as in an unbroken one."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runward._model.errors import UsageError


class Replicas:
    """The DDP wrappers of some parameters, whether or not the user has named the wrappers."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        order = {id(each): at for at, each in enumerate(parameters)}
        found: dict[int, Any] = {}
        objects = gc.get_objects() if order and dist.is_initialized() else ()
        for ddp in (each for each in objects if issubclass(type(each), DistributedDataParallel)):
            if own := [order[id(each)] for each in ddp.parameters() if id(each) in order]:
                found[min(own)] = ddp
        self.wrappers = [wrapper for _, wrapper in sorted(found.items())]
        self.managed = {id(each) for ddp in self.wrappers for each in ddp.parameters()}

    def share_buffers(self) -> None:
        """Broadcast rank 0's buffers now. It may not live until the next forward pass."""
        for ddp in self.wrappers:
            if ddp.will_sync_module_buffers():
                ddp._sync_buffers()
                ddp.require_forward_param_sync = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for ddp in self.wrappers:
                if ddp.static_graph:
                    raise UsageError(f"steps() can't accumulate with {_STATIC}")
                stack.enter_context(ddp.no_sync())
            yield

    def average(
        self, parameters: Sequence[torch.Tensor], micro_batches: int, size: int, sharded: set[int]
    ) -> None:
        """Turn each rank's sum of gradients into the mean over the group's micro-batches."""
        for ddp in self.wrappers:
            _reduce(ddp)
        for each in parameters:
            is_averaged = size == 1 or id(each) in self.managed or id(each) in sharded
            if each.requires_grad and not is_averaged:
                _average_by_hand(each, size)
            if each.grad is not None and size != micro_batches:
                each.grad.mul_(size / micro_batches)


_STATIC = "DDP's static_graph=True. Leave it out, or use find_unused_parameters=True"
_settled: WeakSet[Any] = WeakSet()


def settle_buckets(ddp: Any) -> None:
    """Have DDP lay its buckets out for good, before the first real step.

    It does so after its first backward pass, and with three ranks or more the layout decides the
    order of additions. Two empty passes give the layout that it would guess: last parameter first.
    """
    if ddp.static_graph and ddp.process_group.size() > 2:
        raise UsageError(f"a resumed run would differ from an unbroken one with {_STATIC}")
    if ddp.static_graph or ddp in _settled:
        return
    _settled.add(ddp)
    gradients = [(each, each.grad) for each in ddp.parameters()]
    syncs = ddp.require_forward_param_sync, ddp.require_backward_grad_sync
    ddp.require_backward_grad_sync = True
    for parameter, gradient in gradients:
        parameter.grad = None if gradient is None else torch.zeros_like(gradient)
    for _ in range(2):
        _reduce(ddp)
    for parameter, gradient in gradients:
        # DDP rounds differently for a gradient that is a view of its bucket, so it must stay one.
        is_view = gradient is not None and not gradient.is_sparse
        parameter.grad = parameter.grad.copy_(gradient) if is_view else gradient
    ddp.require_forward_param_sync, ddp.require_backward_grad_sync = syncs


class _Touch(torch.autograd.Function):
    """Makes a backward pass visit a parameter, and add nothing to its gradient."""

    @staticmethod
    def forward(_: Any, chain: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        return chain.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def _reduce(ddp: Any) -> None:
    """Have DDP average the gradients as they stand. A rank needs no batch to take part."""
    parameters, are_sparse = ddp._build_params_for_reducer()
    ddp.require_forward_param_sync = False
    with torch.enable_grad(), _without_hooks(parameters):
        chain = torch.zeros((), device=parameters[0].device)
        ddp._pre_forward(chain)
        for parameter, is_sparse in zip(parameters, are_sparse, strict=True):
            if is_sparse and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter).to_sparse(1)
            chain = _Touch.apply(chain, parameter)
        ddp._post_forward(chain).backward()


@contextmanager
def _without_hooks(parameters: Sequence[Any]) -> Iterator[None]:
    """The user's hooks on gradients would be given None."""
    tables = (t for x in parameters for t in (x._backward_hooks, x._post_accumulate_grad_hooks))
    taken = [(table, table.copy()) for table in tables if table]
    for table, _ in taken:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in taken:
            table.update(hooks)


def _average_by_hand(parameter: torch.Tensor, size: int) -> None:
    """A parameter outside the model, such as a loss's temperature. It may have no gradient."""
    own = parameter.new_zeros(parameter.shape) if parameter.grad is None else parameter.grad
    both = torch.cat([own.to_dense().flatten(), own.new_full([1], parameter.grad is not None)])
    dist.all_reduce(both)
    parameter.grad = (both[:-1] / size).view_as(parameter) if both[-1] else None
