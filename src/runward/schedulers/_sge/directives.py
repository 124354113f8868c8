"""`#$` lines.

Sites name their own parallel environments and resources. We use the names in the user's directives
if there are any, and otherwise the customary `smp`, `mpi`, `h_vmem` and `gpu`.
"""

import re
from collections.abc import Iterator

from runward._model.errors import UsageError
from runward._values.units import clock
from runward.schedulers._directives import FLAG, Dialect, Option, UserOptions, base_60, divide_up
from runward.schedulers._jobs import Request

_MEMORY = ("-l h_vmem", "-l mem_free", "-l m_mem_free", "-l virtual_free", "-l mem", "-l h_rss")
_GPUS = ("-l gpu", "-l gpus", "-l ngpus", "-l gpu_card")
_HOSTS = ("-l h", "-l hostname")


class Qsub(Dialect):
    """Grid Engine's directives."""

    prefix = "#$"
    settings = {
        "-N": "name",
        "-pe": "cpus",
        **dict.fromkeys(_GPUS, "gpus"),
        **dict.fromkeys(_MEMORY, "memory_mb"),
        "-l h_rt": "time_limit_s",
        "-q": "queue",
        "-P": "account",
        "-o": "stdout",
        "-e": "stderr",
        "-j": "join",
        "-wd": "workdir",
        "-cwd": "workdir",
        "-S": "shell",
        "-r": "requeue",
        **dict.fromkeys(_HOSTS, "avoid_nodes"),
    }
    numbers = {"-l h_rt": base_60, **dict.fromkeys(_GPUS, int)}
    reads_whole_script = True

    def parse(self, option: Option) -> Iterator[Option]:
        # A comment such as "#$ 20 a month" or a banner of dollars is no directive.
        if option.key == "-l":
            yield from self.resources(option)
        elif option.key.startswith("-"):
            yield option

    def appends(self, given: UserOptions) -> bool:
        return True

    def is_unsupported(self, option: Option) -> bool:
        return bool(re.match(r"-(sync y|b y|w [vp]|verify)", f"{option.key} {option.value}"))

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        if request.qos:
            raise UsageError("Grid Engine has no QOS: choose a queue, or add a `-l` directive")
        if request.workdir == "." or not (request.workdir or given.last("-wd", "-cwd")):
            yield from self.options({"-cwd": FLAG})
        ours = []
        if (slots := request._slots) and (slots > 1 or given.last("-pe")):
            customary = "mpi" if (request.nodes or 1) > 1 else "smp"
            value = f"{(given.value('-pe') or customary).split()[0]} {slots}"
            ours.append(Option("-pe", value, f"-pe {value}"))
        ours += self.options(
            {
                "-N": request._given_name,
                _key(given, _GPUS): request.gpus or (request.gpus if given.last(*_GPUS) else None),
                _key(given, _MEMORY): _memory_per_slot(request, given),
                "-l h_rt": request.time_limit_s and clock(request.time_limit_s),
                "-q": request.queue,
                "-P": request.account,
                "-o": request.stdout,
                "-e": request.stderr,
                "-j": "n" if request.stderr else None if given.last("-e", "-j") else "y",
                "-wd": None if request.workdir == "." else request.workdir,
                # By default a queue runs every script with csh, whatever its first line says.
                "-S": request.shell or (None if given.last("-S") else "/bin/sh"),
                "-r": "y" if request.requeue else "n",
                "-l h": _hosts(request.avoid_nodes, given),
            }
        )
        yield from ours
        if not given.last("-w") and all(map(_is_verifiable, (*ours, *given))):
            yield self.option("-w", "e")


def _is_verifiable(option: Option) -> bool:
    """Whether `-w e`, which refuses a job that would wait for ever, can judge this option.

    Grid Engine 8.1.9 verifies without the values that hosts report, so it refuses even
    `-l mem_free=1M`. Any resource of a site's own may be such a value.
    """
    return not option.key.startswith("-l ") or bool(
        re.fullmatch(r"-l ([hs]_(rt|cpu|vmem|rss|data|stack|core|fsize)|h|hostname)", option.key)
    )


def _key(given: UserOptions, keys: tuple[str, ...]) -> str:
    return option.key if (option := given.last(*keys)) else keys[0]


def _memory_per_slot(request: Request, given: UserOptions) -> str | None:
    if not request.memory_mb:
        return None
    least = re.search(r" ([1-9]\d*)", given.value("-pe"))
    slots = request._slots or (int(least[1]) if least else 1)
    return f"{divide_up(request.memory_mb * (request.nodes or 1), slots)}M"


def _hosts(avoid: tuple[str, ...], given: UserOptions) -> str | None:
    # The user's own choice of hosts stands: together, the two might leave none.
    return f"!({'|'.join(avoid)})" if avoid and not given.last(*_HOSTS) else None
