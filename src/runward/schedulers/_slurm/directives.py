"""`#SBATCH` lines."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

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
    "--comment": "comment",
}


VARIABLES = {
    "SBATCH_ACCOUNT": "--account",
    "SBATCH_CLUSTERS": "--clusters",
    "SBATCH_CPUS_PER_GPU": "--cpus-per-gpu",
    "SBATCH_ERROR": "--error",
    "SBATCH_GPUS": "--gpus",
    "SBATCH_GPUS_PER_NODE": "--gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "--gpus-per-task",
    "SBATCH_GRES": "--gres",
    "SBATCH_JOB_NAME": "--job-name",
    "SBATCH_MEM_PER_CPU": "--mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "--mem-per-gpu",
    "SBATCH_MEM_PER_NODE": "--mem",
    "SBATCH_NO_REQUEUE": "--no-requeue",
    "SBATCH_OPEN_MODE": "--open-mode",
    "SBATCH_OUTPUT": "--output",
    "SBATCH_PARTITION": "--partition",
    "SBATCH_QOS": "--qos",
    "SBATCH_REQUEUE": "--requeue",
    "SBATCH_SIGNAL": "--signal",
    "SBATCH_TIMELIMIT": "--time",
    "SLURM_CLUSTERS": "--clusters",
}
"""The variables that sbatch reads as options, among the options that runward has to know of."""

TOKEN_MARK = "runward-token:"
"""In the comment of a job whose name can't carry its token."""


def read_seconds(text: str) -> int:
    if "-" in text:
        return parse_duration_s(text)
    return base_60(text) if ":" in text else int(text) * 60


def read_megabytes(text: str) -> int:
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
        "--mem": read_megabytes,
        "--time": read_seconds,
    }
    additive = frozenset({"--gres"})
    unsupported = frozenset({"--test-only", "--wrap"})
    requeueing = "--requeue"

    @staticmethod
    def setting_of(key: str) -> str:
        """Options with the same setting replace each other."""
        return _SETTINGS.get(key, key)

    def inherited(self, environment: Mapping[str, str], request: Request) -> Iterator[str]:
        taken = {self.setting_of(each.key) for each in self.merge(replace(request, requeue=None))}
        for name, key in VARIABLES.items():
            if environment.get(name) and self.setting_of(key) not in taken:
                is_flag = self.setting_of(key) == "requeue"
                yield key if is_flag else self.option(key, environment[name]).text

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
        if key not in ("--wait", "--quiet"):  # runward waits anyway, and needs to see the job's id.
            yield Option(key, attached or option.value, option.text)

    def quote(self, value: str) -> str:
        if re.fullmatch(r"[\w@%+=:,./\[\]-]+", value):
            return value
        return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        name, comment = request._given_name, None
        if request.token and "singleton" in given.value("--dependency"):  # That goes by the name.
            name = given.value("--job-name") or request.name
            comment = f"{given.value('--comment')} {TOKEN_MARK}{request.token}".strip()
        requeue = "--requeue" if request.requeue else "--no-requeue"
        yield from self.options(
            {
                "--job-name": name,
                "--comment": comment,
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
                requeue: None if request.requeue is None else FLAG,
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
