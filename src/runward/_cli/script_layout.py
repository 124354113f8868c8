"""How many workers `runward run` starts, where, and with what."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from runward._model.errors import UsageError
from runward._model.spec import Resources
from runward._values.units import parse_size_mb
from runward.backends import Cluster, Local, Ray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The command's options about nodes, workers and the scheduler, as they were typed."""

    nnodes: str
    nproc_per_node: str | None = None
    tasks: int | None = None
    cpus_per_proc: int | None = None
    gpus_per_proc: int | None = None
    gpus: int | None = None
    memory: str | None
    time_limit: str | None
    queue: str | None
    account: str | None
    qos: str | None
    directives: Sequence[str]
    setup: Sequence[str]

    def fitted_to(self, backend: Local | Cluster | Ray) -> tuple[Resources, dict[str, Any]]:
        """Return what each worker needs, and the backend's settings that are to change."""
        is_local, nodes = isinstance(backend, Local), _nodes(self.nnodes)
        if is_local and nodes > 1:
            raise UsageError(f"--nnodes {nodes} needs a cluster: add --on slurm, or --on ray")
        if is_local and self.memory:
            raise UsageError("--memory is set aside only by a cluster: add --on slurm, or --on ray")
        typed = self.nproc_per_node and _workers(self.nproc_per_node, is_local)
        per_node = _share("--tasks", self.tasks, nodes, "nodes", "--nproc-per-node", typed or None)
        per_node = per_node or 1
        gpus = _share(
            "--gpus", self.gpus, per_node, "workers", "--gpus-per-proc", self.gpus_per_proc
        )
        settings = self._for_scheduler(backend)
        memory = settings.pop("memory")
        memory_mb = None if memory is None else math.ceil(parse_size_mb(memory) / per_node)
        need = Resources(nodes * per_node, self.cpus_per_proc, gpus or 0, memory_mb)
        return need, settings | ({} if is_local else {"workers_per_node": per_node})

    def _for_scheduler(self, backend: Local | Cluster | Ray) -> dict[str, Any]:
        names = ("queue", "account", "qos", "time_limit", "directives", "setup")
        given = {name: getattr(self, name) for name in (*names, "memory")}
        if not isinstance(backend, Cluster):
            if all(given[name] in (None, ()) for name in names):
                return {"memory": self.memory}
            raise UsageError(
                "--queue, --account, --qos, --time, --directive and --setup are for a scheduler: "
                "add --on slurm"
            )
        from runward._batch.settings import as_typed, lines_of, setup_lines

        given = as_typed(backend, given)
        return {name: value for name, value in given.items() if value is not None} | {
            "memory": given["memory"],
            "directives": (*lines_of("directives", backend.directives), *given["directives"]),
            "setup": (*setup_lines(backend.setup), *self.setup),
        }


def _share(
    name: str, total: int | None, parts: int, of: str, other: str, stated: int | None
) -> int | None:
    """Divide one of sbatch's totals, which must agree with torchrun's option for each part."""
    if total is None:
        return stated
    if total % parts:
        raise UsageError(f"{name} {total} can't be shared evenly among {parts} {of}")
    if stated not in (None, total // parts):
        raise UsageError(f"{name} {total} and {other} {stated} disagree: give one of them")
    return total // parts


def _nodes(asked: str) -> int:
    least, _, most = asked.partition(":")
    if not least.isdecimal() or int(least) < 1 or most not in ("", least):
        raise UsageError(
            f"--nnodes takes one number above 0, not {asked!r}: groups have a fixed size"
        )
    return int(least)


def _workers(asked: str, is_local: bool) -> int:
    from runward._os import hardware

    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    if asked not in ("gpu", "cpu", "auto"):
        raise UsageError(
            f"--nproc-per-node takes a number above 0, gpu, cpu or auto, not {asked!r}"
        )
    if not is_local:
        raise UsageError(
            f"--nproc-per-node {asked} would count what this machine has. On a cluster give a "
            "number, and ask for GPUs with --gpus-per-proc"
        )
    gpus = 0 if asked == "cpu" else len(hardware.gpus())
    if asked == "gpu" and not gpus:
        raise UsageError("--nproc-per-node gpu needs a GPU, but this machine has none")
    return gpus or hardware.cores()
