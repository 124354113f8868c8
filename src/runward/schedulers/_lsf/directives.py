"""`#BSUB` lines, for LSF 10.1."""

import re
from collections.abc import Iterator

from runward.schedulers._directives import FLAG, Dialect, Option, UserOptions, base_60, divide_up
from runward.schedulers._jobs import Request


class Bsub(Dialect):
    """LSF's directives."""

    prefix = "#BSUB"
    settings = {
        "-J": "name",
        "-n": "cpus",
        "-gpu": "gpus",
        "-M": "memory_mb",
        "-W": "time_limit_s",
        "-q": "queue",
        "-P": "account",
        "-sla": "qos",
        "-o": "stdout",
        "-oo": "stdout",
        "-e": "stderr",
        "-eo": "stderr",
        "-cwd": "workdir",
        "-r": "requeue",
        "-rn": "requeue",
        "-R": "requirements",
    }
    numbers = {"-W": lambda text: base_60(text) * 60}
    additive = frozenset({"-R"})
    requeueing = "-r"

    def appends(self, given: UserOptions) -> bool:
        return not given.last("-oo", "-eo")

    def is_unsupported(self, option: Option) -> bool:
        return option.key == "-K" or option.key.startswith("-I")

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        name = request._given_name
        array = re.search(r"\[.*", given.value("-J"))
        minutes = divide_up(request.time_limit_s or 0, 60)
        keeps_folder = request.workdir == "." and not given.last("-cwd")
        yield from self.options(
            {
                "-J": name and name + (array[0] if array else ""),
                "-n": request._slots,
                "-gpu": _gpus(request.gpus, given),
                # With no unit, a size means what the site's LSF_UNIT_FOR_LIMITS says.
                "-M": request.memory_mb and f"{request.memory_mb}MB",
                "-W": f"{minutes // 60}:{minutes % 60:02}" if minutes else None,
                "-q": request.queue,
                "-P": request.account,
                "-sla": request.qos,
                "-o": request.stdout,
                "-e": request.stderr,
                "-cwd": None if keeps_folder else request.workdir,
                "-r" if request.requeue else "-rn": FLAG,
            }
        )
        yield from self._requirements(request, given)

    def _requirements(self, request: Request, given: UserOptions) -> Iterator[Option]:
        """LSF joins several `-R`, but takes one `span` among them, and one `mem` to reserve."""
        theirs = [option.value for option in given if option.key == "-R"]
        ours, slots = [], request._slots
        spans_already = any("span[" in value for value in theirs)
        if slots and (request.nodes or not (request.tasks or spans_already)):
            theirs = [re.sub(r"span\[[^\]]*\]", "", value) for value in theirs]
            nodes = request.nodes or 1
            ours.append(f"span[ptile={divide_up(slots, nodes)}]" if nodes > 1 else "span[hosts=1]")
        if request.memory_mb:
            theirs = [re.sub(r"\bmem=[^\],:]*[,:]?", "", value) for value in theirs]
            theirs = [re.sub(r"rusage\[\]|[,:](?=\])", "", value) for value in theirs]
            ours.append(f"rusage[mem={request.memory_mb}MB/host]")
        if request.avoid_nodes:
            ours.append(f"select[{' && '.join(f'hname!={_host(n)}' for n in request.avoid_nodes)}]")
        if ours:
            for value in filter(None, map(str.strip, [*theirs, *ours])):
                yield Option("-R", value, f"-R '{value}'" if '"' in value else f'-R "{value}"')


def _gpus(gpus: int | None, given: UserOptions) -> str | None:
    if gpus is None or not (gpus or given.last("-gpu")):
        return None
    others = [part for part in given.value("-gpu").split(":") if re.match(r"(?!num=)\w", part)]
    return ":".join([f"num={gpus}", *others])


def _host(name: str) -> str:
    return "'" + re.sub(r"[^\w.-]", "", name) + "'"
