"""A job's request, and helpers that build its status."""

import re
from collections.abc import Iterable, Sequence

from runward._model.data import Data
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase


class Request(Data, frozen=True, kw_only=True):
    """What a job asks for. A setting left at None is up to the script, and then to the site."""

    name: str | None = None
    token: str | None = None
    """Letters and digits, new for each attempt, by which the job can be found again."""
    nodes: int | None = None
    tasks: int | None = None
    """The number of tasks on all nodes together."""
    cpus: int | None = None
    """The CPUs of each task."""
    gpus: int | None = None
    """The GPUs on each node."""
    memory_mb: int | None = None
    """The memory on each node."""
    time_limit_s: int | None = None
    queue: str | None = None
    account: str | None = None
    qos: str | None = None
    stdout: str | None = None
    """A path as the scheduler reads it, so placeholders such as Slurm's `%j` are filled in."""
    stderr: str | None = None
    """If nobody sets this, errors go with the output."""
    workdir: str | None = None
    """Where the job starts. If nobody sets this, where it was submitted."""
    shell: str | None = None
    """What runs the script. Grid Engine and PBS take this from a directive and ignore `#!`."""
    requeue: bool | None = False
    """Whether the scheduler may run the job again, under the same id.

    A plugin may read None as False. Slurm's leaves it to the script and the site.
    """
    appends: bool = False
    """Whether output is added to a file that exists. It is read from directives, not written."""
    avoid_nodes: tuple[str, ...] = ()
    """Nodes that the job should not run on. PBS and `direct` ignore this."""
    directives: tuple[str, ...] = ()
    """Further options in the scheduler's own words, with or without a prefix such as `#SBATCH`."""

    def __post_init__(self) -> None:
        if self.token is not None and not (self.token.isascii() and self.token.isalnum()):
            raise UsageError(f"a token is made of letters and digits, unlike {self.token!r}")
        for setting in ("nodes", "tasks", "cpus", "gpus", "memory_mb", "time_limit_s"):
            least = 0 if setting == "gpus" else 1
            if (number := getattr(self, setting)) is not None and number < least:
                raise UsageError(f"{setting} must be at least {least}, not {number}")

    @property
    def _given_name(self) -> str | None:
        """The `job_name`, unless the request leaves the name to the script."""
        return self.job_name if self.name or self.token else None

    @property
    def _slots(self) -> int | None:
        """The CPUs of all tasks together, unless the request leaves its size to the script."""
        if not (self.nodes or self.tasks or self.cpus):
            return None
        return (self.tasks or self.nodes or 1) * (self.cpus or 1)

    @property
    def job_name(self) -> str:
        """The name in the queue: one that every scheduler takes, ending in the token.

        The name is the one field that all queues and all accounts can be searched by. Slurm 22.05,
        for one, records a comment only once the job has ended, and only if the site asks.
        """
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", self.name or "job")
        if not name[0].isalpha():
            name = f"job{name}"
        return f"{name[:40]}.{self.token}" if self.token else name


class InPlaceRequest(Request, frozen=True, kw_only=True):
    """A job that may be submitted from the user's directory, with its folder as its argument."""

    start_dir: str
    own: Request
    """The user's working directory, and those of their output files that the scheduler can open."""
    output: str
    """The file in the job's folder that takes the output, if `own` names none."""


ABSENT = JobStatus(Phase.ABSENT)


def exited(status: int, nodes: tuple[str, ...] = ()) -> JobStatus:
    """Return the status of a job whose script exited, and which the scheduler did not end."""
    code = Exit.NONZERO_EXIT if status else Exit.SUCCESS
    cause = code.because(f"the job exited with status {status}")
    return JobStatus(Phase.ENDED, nodes=nodes, cause=cause, exit_status=status)


def by_job(job_ids: Sequence[str], rows: Iterable[tuple[str, JobStatus]]) -> dict[str, JobStatus]:
    """Give each job one status. An array has a row for each task, and lives while one does."""
    statuses = dict.fromkeys(job_ids, ABSENT)
    for job_id, status in rows:
        if job_id in statuses:
            statuses[job_id] = min(statuses[job_id], status, key=_precedence)
    return statuses


def _precedence(status: JobStatus) -> tuple[int, bool]:
    order = (Phase.RUNNING, Phase.WAITING, Phase.NEVER_RUNNABLE, Phase.ENDED, Phase.ABSENT)
    return order.index(status.phase), status.cause is None or status.cause.status == Exit.SUCCESS
