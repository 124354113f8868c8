"""`#PBS` lines. Sizes are written as a `select`, or Torque's way if the user's directives are."""

import re
from collections.abc import Iterator

from runward._model.errors import UsageError
from runward._values.units import clock
from runward.schedulers._directives import Dialect, Option, UserOptions, base_60, divide_up
from runward.schedulers._jobs import Request


class Qsub(Dialect):
    """The directives of PBS and Torque."""

    prefix = "#PBS"
    settings = {
        "-N": "name",
        "-l select": "nodes",
        "-l nodes": "nodes",
        "-l ncpus": "cpus",
        "-l ngpus": "gpus",
        "-l mem": "memory_mb",
        "-l walltime": "time_limit_s",
        "-q": "queue",
        "-A": "account",
        "-l qos": "qos",
        "-o": "stdout",
        "-e": "stderr",
        "-j": "join",
        "-S": "shell",
        "-r": "requeue",
    }
    numbers = {"-l walltime": base_60}
    # PBS starts a job in the home folder, and has no directive to say otherwise.
    start_lines = ('cd "$PBS_O_WORKDIR" || exit 1',)

    def parse(self, option: Option) -> Iterator[Option]:
        if re.match(r"-[A-Za-z].", option.key):
            option = Option(option.key[:2], option.key[2:], option.text)
        yield from self.resources(option) if option.key == "-l" else [option]

    def is_unsupported(self, option: Option) -> bool:
        blocks = option.key == "-W" and "block=true" in option.value.lower()
        return blocks or option.key in ("-I", "-z")

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        is_array = given.last("-J", "-t")
        yield from self.options(
            {
                "-N": request._given_name,
                **_size(request, given),
                "-l walltime": request.time_limit_s and clock(request.time_limit_s),
                "-q": request.queue,
                "-A": request.account,
                "-l qos": request.qos,
                "-o": request.stdout,
                "-e": request.stderr,
                "-j": "n" if request.stderr else None if given.last("-e", "-j") else "oe",
                "-S": request.shell or (None if given.last("-S") else "/bin/sh"),
                # PBS Pro refuses an array that can't be rerun.
                "-r": "y" if request.requeue or is_array else "n",
            }
        )


def _size(request: Request, given: UserOptions) -> dict[str, object]:
    memory = request.memory_mb and f"{request.memory_mb}mb"
    if not (request.nodes or request.tasks or request.cpus or memory or request.gpus is not None):
        return {}
    if given.last("-l nodes"):
        count, chunk = _split_chunk(given.value("-l nodes"), request)
        chunk |= _parts(ppn=_cores(request, count, chunk), gpus=request.gpus)
        # To Torque, mem is the whole job's.
        total = request.memory_mb and f"{request.memory_mb * count}mb"
        return {"-l nodes": _join_chunk(count, chunk), "-l mem": total}
    if not given.last("-l select") and given.last("-l ncpus", "-l ngpus", "-l mem"):
        # PBS Pro refuses a select beside these, and some sites allow nothing else.
        nodes = request.nodes or 1
        cores = _cores(request, nodes, {})
        return {
            "-l ncpus": cores and cores * nodes,
            "-l ngpus": request.gpus and request.gpus * nodes,
            "-l mem": request.memory_mb and f"{request.memory_mb * nodes}mb",
        }
    count, chunk = _split_chunk(given.value("-l select"), request)
    ranks = request.tasks and divide_up(request.tasks, count)
    cores = _cores(request, count, chunk)
    chunk |= _parts(ncpus=cores, mpiprocs=ranks, ngpus=request.gpus, mem=memory)
    # Left to itself, PBS may put several chunks on one node.
    scatter = (request.nodes or 1) > 1 and not given.last("-l place")
    return {"-l select": _join_chunk(count, chunk), "-l place": "scatter" if scatter else None}


def _split_chunk(spec: str, request: Request) -> tuple[int, dict[str, str]]:
    """Split '2:ncpus=4:big' into a count, which the request may change, and parts by name."""
    if "+" in spec:
        raise UsageError(f"{spec!r} has several kinds of node: give the job's size there alone")
    parts = re.findall(r"[^:]+", spec)
    count = int(parts.pop(0)) if parts and parts[0].isdecimal() else 1
    return request.nodes or count or 1, {part.split("=")[0]: part for part in parts}


def _cores(request: Request, nodes: int, chunk: dict[str, str]) -> int | None:
    if not (request.tasks or request.cpus):
        return None
    written = chunk.get("mpiprocs", "").partition("=")[2]
    ranks = (
        divide_up(request.tasks, nodes)
        if request.tasks
        else int(written)
        if written.isdecimal()
        else 1
    )
    return ranks * (request.cpus or 1)


def _parts(**values: object) -> dict[str, str]:
    return {name: f"{name}={value}" for name, value in values.items() if value is not None}


def _join_chunk(count: int, chunk: dict[str, str]) -> str:
    return ":".join([str(count), *chunk.values()])
