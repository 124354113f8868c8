"""Which ranks are the root cause when several fail.

When one rank dies its peers fail with connection errors, and theirs can arrive first: the rank
at fault may still be busy in a `finally`. So the first fault starts a wait for more, whose length
depends on what is known so far.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from runward._model.exit_codes import Exit
from runward._model.faults import Failure, Fault, Kind, alike, ranks_of
from runward._model.reasons import Why
from runward._model.records import Worker

CULPRIT_WAIT_S = 10.0
"""How long connection errors wait for a better explanation."""

PEERS_WAIT_S = 0.5
"""How long an error waits for other ranks to fail alike, so that they are told together."""

MAX_TRACES = 32
"""Past this many, faults that differ only in their numbers are kept as one."""

_ABSENT = Fault(Kind.LOST, Exit.WORKER_HUNG, Why.ABSENT_FROM_COLLECTIVE())


class RootCause:
    """Collects an attempt's faults until `deadline`, and then tells causes from echoes."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.faults: dict[int, Fault] = {}
        self.deadline = math.inf

    def add(self, rank: int, fault: Fault, now: float) -> None:
        """Take a rank's first fault. How it exits after an exception is no news."""
        if rank in self.faults:
            return
        self.faults[rank] = fault
        if fault.kind is Kind.TRANSPORT:
            wait_s = CULPRIT_WAIT_S
        elif fault.signal or fault.exit is Exit.NODE_FAILURE:
            wait_s = 0.0
        else:
            wait_s = PEERS_WAIT_S
        self.deadline = min(self.deadline, now + wait_s)

    def conclude(self, *, warned: bool) -> Failure:
        """Name the causes. After a preemption warning, anything but a bug is the preemption."""
        sharing: dict[Fault, list[int]] = {}
        for rank, fault in self.faults.items():
            sharing.setdefault(fault, []).append(rank)
        if len(sharing) > MAX_TRACES:
            sharing = {
                group[0]: [rank for fault in group for rank in sharing[fault]]
                for group in alike(sharing)
            }
        faults = [replace(fault, ranks=tuple(sorted(ranks))) for fault, ranks in sharing.items()]
        echoes = [fault for fault in faults if fault.kind is Kind.TRANSPORT]
        causes = [fault for fault in faults if fault.kind is not Kind.TRANSPORT]
        if not causes and (absent := self._absent):
            causes = [replace(_ABSENT, ranks=absent)]
        elif not causes:
            causes, echoes = echoes, []
        cause, *others = sorted(causes, key=_could_be_an_echo)
        if warned and (
            cause.kind not in (Kind.USER, Kind.REFUSED) or cause.exit is Exit.NONZERO_EXIT
        ):
            cause = replace(cause, kind=Kind.PREEMPTED, exit=Exit.PREEMPTED)
        return Failure((cause, *others), tuple(echoes))

    @property
    def _absent(self) -> tuple[int, ...]:
        """If half the ranks have timed out in a collective, the rest are what they waited for."""
        rest = tuple(rank for rank in range(self._size) if rank not in self.faults)
        has_timed_out = any(fault.is_timeout for fault in self.faults.values())
        return rest if has_timed_out and len(rest) <= len(self.faults) else ()


def locate(failure: Failure, workers: Mapping[int, Worker], *, is_local: bool) -> Failure:
    """Name the node, if all the root causes were on one. On a lone machine only hardware counts."""
    cause = failure.cause
    ranks = cause.ranks if cause.is_hardware else ranks_of(failure.faults)
    hosts = {workers[rank].host for rank in ranks if rank in workers}
    if len(hosts) != 1 or (is_local and not cause.is_hardware):
        return failure
    return replace(failure, faults=(replace(cause, node=hosts.pop()), *failure.faults[1:]))


def _could_be_an_echo(fault: Fault) -> bool:
    # No peer can cause a SIGKILL or a segfault. Gloo and NCCL do abort when they lose one.
    return fault.signal in (None, "SIGABRT") and fault.exit is not Exit.NODE_FAILURE
