"""Seeing whether the ranks wait for each other in the steps of a pass over a loader."""

from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist

from runward._model.errors import UsageError
from runward._worker.session import current


class Steps:
    """Watches a pass's steps: what the user's code does between one batch and the next."""

    def __init__(self) -> None:
        self.begun = 0
        self.have_collectives = False
        """A step after the first used the process group. In the first, evaluation does too."""
        self._have_reports = False
        self._at_start = self._at_step = _activity()
        self._hooks = ExitStack()

    def close(self) -> None:
        self._hooks.close()

    def begin(self) -> None:
        self.begun += 1
        self._at_step = _activity()

    def end(self) -> None:
        self.close()
        if self.begun > 1:
            collectives, reports = _activity()
            self.have_collectives |= collectives != self._at_step[0]
            self._have_reports |= reports != self._at_step[1]

    def is_only_a_look(self) -> bool:
        """One batch at most was taken, and the ranks have done nothing together since."""
        return self.begun <= 1 and _activity() == self._at_start

    def check_uneven_end(self, *, is_next: bool) -> None:
        """Only some ranks will have a last batch, so they must not wait for the others in it."""
        one_step_tells = is_next and self.begun == 1 and _activity() != self._at_step
        if self.have_collectives or self._have_reports or one_step_tells:
            raise uneven_end()
        if is_next and not self.begun:  # With fewer items than ranks, no earlier step can tell.
            hook = torch.nn.modules.module.register_module_forward_pre_hook(_refuse_training)
            self._hooks.callback(hook.remove)


def _refuse_training(module: object, _: object) -> None:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel) and torch.is_grad_enabled():
        raise uneven_end()


def uneven_end() -> UsageError:
    return UsageError(
        "some workers would have no item for the epoch's last step, in which the others "
        "would wait for them. Give the DataLoader drop_last=True to leave that step out, "
        "or a larger batch_size. In place of batch_size=None, pass batch_size=1, "
        "drop_last=True and collate_fn=operator.itemgetter(0). With fewer items than workers, "
        "use fewer workers"
    )


def _activity() -> tuple[int, int]:
    """How many collectives of torch, and how many reports, this rank has made."""
    collectives = 0
    if dist.is_initialized():
        with suppress(RuntimeError):  # Only gloo, NCCL and UCC count them.
            collectives = dist.group.WORLD._get_sequence_number_for_group()
    return collectives, current("a prepared loader", or_child=True).reports
