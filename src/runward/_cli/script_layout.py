"""How many workers `runward run` starts, where, and with what."""

import dataclasses
import math
import re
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
        is_local, (fewest_nodes, nodes) = (
            isinstance(backend, Local),
            _range("--nnodes", self.nnodes),
        )
        if is_local and fewest_nodes > 1:
            raise UsageError(f"--nnodes {self.nnodes} needs a cluster: add --on slurm, or --on ray")
        nodes = 1 if is_local else nodes
        if self.tasks and fewest_nodes < nodes:
            raise UsageError("with a range of nodes, give --nproc-per-node in place of --tasks")
        if is_local and self.memory:
            raise UsageError("--memory is set aside only by a cluster: add --on slurm, or --on ray")
        least, typed = _workers(self.nproc_per_node, is_local) if self.nproc_per_node else (0, 0)
        per_node = _share("--tasks", self.tasks, nodes, "nodes", "--nproc-per-node", typed or None)
        per_node = per_node or 1
        gpus = _share(
            "--gpus", self.gpus, per_node, "workers", "--gpus-per-proc", self.gpus_per_proc
        )
        settings = self._for_scheduler(backend)
        memory = settings.pop("memory")
        memory_mb = None if memory is None else math.ceil(parse_size_mb(memory) / per_node)
        fewest, most = fewest_nodes * (least or per_node), nodes * per_node
        need = Resources(most, self.cpus_per_proc, gpus or 0, memory_mb, fewest * (fewest < most))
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


def _range(option: str, asked: str) -> tuple[int, int]:
    """torchrun's MIN:MAX, sbatch's MIN-MAX, or one number for both."""
    ends = re.fullmatch(r"([0-9]{1,9})(?:[:-]([0-9]{1,9}))?", asked)
    if not ends or int(ends[1]) < 1:
        raise UsageError(f"{option} takes a number above 0, or a range such as 1:4, not {asked!r}")
    fewest, most = int(ends[1]), int(ends[2] or ends[1])
    if fewest > most:
        raise UsageError(f"{option} {asked} is backwards: give the fewest first")
    return fewest, most


def _workers(asked: str, is_local: bool) -> tuple[int, int]:
    from runward._os import hardware

    if ":" in asked and not is_local:
        raise UsageError("a cluster's nodes are all alike: give the range to --nnodes")
    if ":" in asked or (asked.isdecimal() and int(asked) > 0):
        return _range("--nproc-per-node", asked)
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
    return (gpus or hardware.cores(),) * 2
