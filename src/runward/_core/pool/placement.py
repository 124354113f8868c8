"""Sharing nodes' cores, GPUs and memory among groups and validations."""

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from runward._model.data import Data
from runward._model.spec import Resources

MAX_PROCESSES = 256
"""On one machine at once, not counting the workers' own children."""

MAX_RANKS = 16_384

_SLACK = 1e-6  # Ten tenths of a GPU must fit on one.


class Node(Data, frozen=True):
    """As much of a machine as we may use."""

    cpus: float
    gpus: int = 0
    memory_mb: int | None = None

    def holds(self, need: Resources) -> int:
        """How many processes with this need fit on the empty node."""
        counts = [MAX_PROCESSES, _by_cpus(self.cpus, need), _by_gpus([1.0] * self.gpus, need)]
        if need.memory_mb and self.memory_mb:
            counts.append(self.memory_mb // need.memory_mb)
        return min(counts)

    def covers(self, part: "Node") -> bool:
        has_memory = (self.memory_mb or math.inf) >= (part.memory_mb or 0)
        return self.cpus >= part.cpus and self.gpus >= part.gpus and has_memory


def _by_cpus(free: float, need: Resources) -> int:
    each = 1.0 if need.cpus is None else need.cpus
    return max(0, math.floor(free / each + _SLACK)) if each else MAX_PROCESSES


def _by_gpus(free: Iterable[float], need: Resources) -> int:
    if need.gpus == 0:
        return MAX_PROCESSES
    shares = sum(max(0, math.floor(part / min(need.gpus, 1.0) + _SLACK)) for part in free)
    return shares // math.ceil(need.gpus)


class Grant(Data, frozen=True):
    """The part of one node that a group or a validation has been given."""

    threads: int
    """The threads of each process."""
    cpus: float
    gpus: tuple[tuple[int, ...], ...]
    """The GPUs of each process, counted among the node's."""
    gpu_share: float
    """How much of each of those it has."""
    memory_mb: int = 0

    @property
    def visible(self) -> list[int]:
        return list(dict.fromkeys(gpu for own in self.gpus for gpu in own))


def threads_for(need: Resources, cores: int) -> int:
    share = cores // need.workers if need.cpus is None else min(int(need.cpus), cores)
    return max(1, share)


def gpus_needed(need: Resources) -> int:
    if need.gpus == 0 or need.gpus >= 1:
        return need.workers * int(need.gpus)
    return math.ceil(need.workers / math.floor(1 / need.gpus + _SLACK))


class NodeResources:
    """The cores, GPUs and memory of one node that are still free."""

    def __init__(self, node: Node) -> None:
        self.node, self._cores = node, max(1, int(node.cpus))
        self._free_cpus = float(node.cpus)
        self._free_gpus = dict.fromkeys(range(node.gpus), 1.0)
        self._free_mb = node.memory_mb or math.inf
        self._groups = self._processes = 0

    @property
    def has_room(self) -> bool:
        return self._free_cpus > _SLACK

    @property
    def has_group(self) -> bool:
        return self._groups > 0

    def room_for(self, need: Resources) -> int:
        """How many more processes with this need fit."""
        by_gpus = _by_gpus(self._free_gpus.values(), need)
        by_memory = max(0, self._free_mb) / need.memory_mb if need.memory_mb else math.inf
        by_cpus = _by_cpus(self._free_cpus, need)
        return int(min(MAX_PROCESSES - self._processes, by_cpus, by_gpus, by_memory))

    def take_for_group(self, need: Resources) -> Grant | None:
        """None if the group must wait. One that is alone never does, however large it is."""
        grant = self._fit(need, threads_for(need, self._cores), squeeze=not self.has_group)
        self._groups += grant is not None
        return grant

    def take_for_validation(self, need: Resources, beside: Resources) -> Grant:
        """A validation never waits, since trials may be waiting for it. New trials wait instead."""
        threads = threads_for(beside if need.cpus is None else need, self._cores)
        grant = self._fit(need, threads, squeeze=True)
        assert grant is not None
        return grant

    def give_back(self, grant: Grant, *, group: bool) -> None:
        self._count(grant, group, -1)

    def take_again(self, grant: Grant, *, group: bool) -> None:
        """Count a grant that an earlier controller made."""
        self._count(grant, group, 1)

    def _count(self, grant: Grant, group: bool, sign: int) -> None:
        self._groups += sign * group
        self._processes += sign * len(grant.gpus)
        self._free_cpus -= sign * grant.cpus
        self._free_mb -= sign * grant.memory_mb
        for own in grant.gpus:
            for gpu in own:
                self._free_gpus[gpu] -= sign * grant.gpu_share

    def _fit(self, need: Resources, threads: int, *, squeeze: bool) -> Grant | None:
        cpus = need.workers * (threads if need.cpus is None else need.cpus)
        fits = cpus <= self._free_cpus + _SLACK and self._processes + need.workers <= MAX_PROCESSES
        memory_mb = need.workers * (need.memory_mb or 0)
        if not (fits and memory_mb <= max(0, self._free_mb)) and not squeeze:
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
        self._free_mb -= memory_mb
        return Grant(threads, cpus, tuple(gpus), share, memory_mb)


Grants = dict[int, Grant]
"""By node, in the order of the ranks."""


def place_group(
    pools: Sequence[NodeResources], need: Resources, per_node: int | None, *, spread: bool
) -> Grants | None:
    """Place a group on some of the nodes. None if it must wait."""
    counts: list[int] | None = [need.workers]
    if len(pools) > 1:
        most = per_node or MAX_PROCESSES
        counts = _share_out(need.workers, [min(p.room_for(need), most) for p in pools], spread)
        if counts is None and not any(pool.has_group for pool in pools):
            counts = _share_out(
                need.workers, most_processes([p.node for p in pools], need, most), True
            )
    grants = {}
    for index, count in enumerate(counts or ()):
        if count and (grant := pools[index].take_for_group(replace(need, workers=count))):
            grants[index] = grant
    return grants or None


def most_processes(nodes: Iterable[Node], need: Resources, per_node: int | None) -> list[int]:
    """How many such processes each node takes at most. Cores can be shared, and GPUs can't."""
    sharing = replace(need, cpus=0.0, memory_mb=None)
    return [min(node.holds(sharing), per_node or MAX_PROCESSES) for node in nodes]


def _share_out(workers: int, rooms: Sequence[int], spread: bool) -> list[int] | None:
    if sum(rooms) < workers:
        return None
    counts = [0] * len(rooms)
    # Spread, the smallest go first and leave their share to the rest. Packed, as few as will do.
    order = sorted(range(len(rooms)), key=lambda at: rooms[at] if spread else -rooms[at])
    for done, at in enumerate(order):
        counts[at] = min(rooms[at], math.ceil(workers / (len(order) - done)) if spread else workers)
        workers -= counts[at]
    return counts


def lay_out(
    need: Resources, groups: int, kinds: Sequence[Node], per_node: int | None
) -> tuple[Node, ...]:
    """The nodes to ask a scheduler for, which are all alike: as few as hold one such group.

    If that is a single node, it is made large enough for up to `groups` of them. `kinds` has an
    entry for each node that the cluster has, if that is known.
    """
    sizes = sorted((node.holds(need) for node in kinds), reverse=True)
    feasible = (size for count, size in enumerate(sizes, 1) if size * count >= need.workers)
    most = per_node or next(feasible, None) or max([*sizes, 0]) or min(need.workers, MAX_PROCESSES)
    count = math.ceil(need.workers / most)
    each = math.ceil(need.workers / count) * max(1, min(groups, most // need.workers))
    cpus = max(1, math.ceil(each * (1.0 if need.cpus is None else need.cpus) - _SLACK))
    gpus = gpus_needed(replace(need, workers=each))
    return (Node(cpus, gpus, need.memory_mb and need.memory_mb * each),) * count
