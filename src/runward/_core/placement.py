"""Sharing one machine's cores and GPUs among groups and validations."""

import math
from collections.abc import Sequence

from runward._core.data import Data
from runward._core.spec import Resources

MAX_PROCESSES = 256
"""On one machine at once, not counting the workers' own children."""

_SLACK = 1e-6  # Ten tenths of a GPU must fit on one.


class Grant(Data, frozen=True):
    threads: int
    """For each process."""
    cpus: float
    gpus: tuple[tuple[str, ...], ...]
    """The GPUs of each process."""
    gpu_share: float
    """How much of each of those it has."""

    @property
    def visible(self) -> list[str]:
        return list(dict.fromkeys(gpu for own in self.gpus for gpu in own))


def threads_for(need: Resources, cores: int) -> int:
    share = cores // need.workers if need.cpus is None else min(int(need.cpus), cores)
    return max(1, share)


def gpus_needed(need: Resources) -> int:
    if need.gpus == 0 or need.gpus >= 1:
        return need.workers * int(need.gpus)
    return math.ceil(need.workers / math.floor(1 / need.gpus + _SLACK))


class Pool:
    def __init__(self, cores: int, gpus: Sequence[str]) -> None:
        self._cores = cores
        self._free_cpus = float(cores)
        self._free_gpus = dict.fromkeys(gpus, 1.0)
        self._groups = self._processes = 0

    @property
    def has_room(self) -> bool:
        return self._free_cpus > _SLACK

    def take_for_group(self, need: Resources) -> Grant | None:
        """None if it must wait. A group that is alone never does, however large it is."""
        grant = self._fit(need, threads_for(need, self._cores), squeeze=self._groups == 0)
        self._groups += grant is not None
        return grant

    def take_for_validation(self, need: Resources, beside: Resources) -> Grant:
        """A validation never waits, since trials may be waiting for it. New trials wait instead."""
        threads = threads_for(beside if need.cpus is None else need, self._cores)
        grant = self._fit(need, threads, squeeze=True)
        assert grant is not None
        return grant

    def give_back(self, grant: Grant, *, group: bool) -> None:
        self._groups -= group
        self._processes -= len(grant.gpus)
        self._free_cpus += grant.cpus
        for own in grant.gpus:
            for gpu in own:
                self._free_gpus[gpu] += grant.gpu_share

    def _fit(self, need: Resources, threads: int, *, squeeze: bool) -> Grant | None:
        cpus = need.workers * (threads if need.cpus is None else need.cpus)
        fits = cpus <= self._free_cpus + _SLACK and self._processes + need.workers <= MAX_PROCESSES
        if not fits and not squeeze:
            return None
        share, free, gpus = min(need.gpus, 1.0), dict(self._free_gpus), []
        for _ in range(need.workers):
            # The fullest GPU that fits, so that whole ones stay free; failing that, the emptiest.
            ranked = sorted(free, key=lambda g: (free[g] + _SLACK < share, abs(free[g] - share)))
            # Even when squeezed, ranks never crowd each other: NCCL refuses two on one GPU.
            ranked.sort(key=lambda g: self._free_gpus[g] - free[g] + share > 1 + _SLACK)
            own = tuple(ranked[: math.ceil(need.gpus)])
            if not squeeze and any(free[gpu] + _SLACK < share for gpu in own):
                return None
            free |= {gpu: free[gpu] - share for gpu in own}
            gpus.append(own)
        self._free_cpus, self._free_gpus = self._free_cpus - cpus, free
        self._processes += need.workers
        return Grant(threads, cpus, tuple(gpus), share)
