"""`#SBATCH` lines."""

import re
from collections.abc import Iterator

from runward._model.errors import UsageError
from runward._values.units import clock, parse_duration_s, parse_size_mb
from runward.schedulers._directives import FLAG, Dialect, Option, UserOptions, base_60
from runward.schedulers._jobs import Request
from runward.schedulers._slurm.hostlist import expand

_LONG = {
    "-A": "--account",
    "-a": "--array",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-d": "--dependency",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-L": "--licenses",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-Q": "--quiet",
    "-q": "--qos",
    "-t": "--time",
    "-W": "--wait",
    "-w": "--nodelist",
    "-x": "--exclude",
}

_SETTINGS = {
    "--job-name": "name",
    "--nodes": "nodes",
    "--ntasks": "tasks",
    "--ntasks-per-node": "tasks",
    "--cpus-per-task": "cpus",
    "--cpus-per-gpu": "cpus",
    "--gres": "gpus",
    "--gpus": "gpus",
    "--gpus-per-node": "gpus",
    "--gpus-per-socket": "gpus",
    "--gpus-per-task": "gpus",
    "--mem": "memory_mb",
    "--mem-per-cpu": "memory_mb",
    "--mem-per-gpu": "memory_mb",
    "--time": "time_limit_s",
    "--partition": "queue",
    "--account": "account",
    "--qos": "qos",
    "--output": "stdout",
    "--error": "stderr",
    "--chdir": "workdir",
    "--requeue": "requeue",
    "--no-requeue": "requeue",
    "--exclude": "avoid_nodes",
}


def _seconds(text: str) -> int:
    if "-" in text:
        return parse_duration_s(text)
    return base_60(text) if ":" in text else int(text) * 60


def _megabytes(text: str) -> int:
    return int(text) if text.isdecimal() else parse_size_mb(text)


class Sbatch(Dialect):
    """Slurm's directives."""

    prefix = "#SBATCH"
    settings = _SETTINGS
    numbers = {
        "--nodes": int,
        "--ntasks": int,
        "--cpus-per-task": int,
        "--gres": lambda text: int(re.sub(r"^gpu:([\w.-]+:)?", "", text)),
        "--gpus-per-node": lambda text: int(text.rpartition(":")[2]),
        "--mem": _megabytes,
        "--time": _seconds,
    }
    additive = frozenset({"--gres"})
    unsupported = frozenset({"--wait", "--quiet", "--test-only", "--wrap"})
    requeueing = "--requeue"

    def appends(self, given: UserOptions) -> bool:
        return given.value("--open-mode").lower().startswith("a")

    def parse(self, option: Option) -> Iterator[Option]:
        key, attached = option.key, ""
        if key.startswith("--"):
            key, _, attached = key.partition("=")
            known = {*_SETTINGS, *_LONG.values()}
            # sbatch takes any abbreviation that fits only one option.
            if key not in known and len(fits := [k for k in known if k.startswith(key)]) == 1:
                key = fits[0]
        elif key[:2] in _LONG:
            key, attached = _LONG[key[:2]], key[2:]
        yield Option(key, attached or option.value, option.text)

    def quote(self, value: str) -> str:
        if re.fullmatch(r"[\w@%+=:,./\[\]-]+", value):
            return value
        return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        if request.token and "singleton" in given.value("--dependency"):
            raise UsageError(
                "--dependency=singleton would have no effect, because runward gives each job a"
                " name of its own: remove it"
            )
        yield from self.options(
            {
                "--job-name": request._given_name,
                "--nodes": request.nodes,
                "--ntasks": request.tasks,
                "--cpus-per-task": request.cpus,
                "--gres": _gres(request.gpus, given),
                "--mem": request.memory_mb and f"{request.memory_mb}M",
                "--time": request.time_limit_s and clock(request.time_limit_s),
                "--partition": request.queue,
                "--account": request.account,
                "--qos": request.qos,
                "--output": request.stdout,
                "--error": request.stderr,
                "--chdir": request.workdir,
                "--exclude": _excluded(request.avoid_nodes, given),
                "--requeue" if request.requeue else "--no-requeue": FLAG,
            }
        )
        if request.requeue and not given.last("--open-mode"):
            # Otherwise each restart empties the output of the one before.
            yield self.option("--open-mode", "append")


def _gres(gpus: int | None, given: UserOptions) -> str | None:
    """Only the last `--gres` counts, so it keeps the user's other resources and type of GPU."""
    if gpus is None:
        return None
    resources = re.findall(r"[^,]+", given.value("--gres"))
    others = [item for item in resources if item.split(":")[0] not in ("gpu", "none")]
    counts = given.value("--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task")
    typed = re.search(r"\bgpu:(?!\d+(?:,|$))([^:,]+)", f"{given.value('--gres')},gpu:{counts}")
    wanted = f"gpu:{typed[1]}:{gpus}" if typed else f"gpu:{gpus}"
    return ",".join([wanted, *others] if gpus else others) or "none"


def _excluded(avoid: tuple[str, ...], given: UserOptions) -> str | None:
    # Slurm 22.05 refuses a job that both demands a node and excludes it.
    demanded = expand(given.value("--nodelist"))
    if not (nodes := [node for node in avoid if node not in demanded]):
        return None
    return ",".join(filter(None, [given.value("--exclude"), *nodes]))
