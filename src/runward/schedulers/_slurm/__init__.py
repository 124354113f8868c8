"""Slurm, as tested on 22.05. An id is a number, with `;cluster` where Slurm names one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._directives import UserOptions
from runward.schedulers._jobs import Request, by_job
from runward.schedulers._replies import Reply, frame, mark_start, unexpected, unframe
from runward.schedulers._slurm.allocations import SlurmAllocationSupport
from runward.schedulers._slurm.directives import TOKEN_MARK, Sbatch, read_seconds
from runward.schedulers._slurm.refusals import REFUSALS
from runward.schedulers._slurm.states import base_id, read_post_mortem, read_state
from runward.schedulers._slurm.submission import sbatch_command
from runward.schedulers._tabular import OUTAGE, Choices, TabularScheduler

# Filters in a user's profile would hide their job from us, and we would take it for gone.
_SQUEUE = (
    "unset SQUEUE_ACCOUNT SQUEUE_LICENSES SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS SQUEUE_USERS;"
    " squeue --noheader --all --states=all"
)
_SCANCEL = (
    "unset SCANCEL_ACCOUNT SCANCEL_BATCH SCANCEL_INTERACTIVE SCANCEL_NAME SCANCEL_PARTITION"
    " SCANCEL_QOS SCANCEL_STATE SCANCEL_USER SCANCEL_WCKEY; scancel"
)
_COLUMNS = "--format='%F|%T|%P|%N|%r'"
_SACCT = "sacct --noheader --parsable2"
_UNKNOWN_ID = r"Invalid job id specified"

_ASSOCIATIONS = 'sacctmgr --noheader --parsable2 show associations user="$(id -un)"'


class Slurm(TabularScheduler):
    """Drives sbatch, squeue, sacct and scancel."""

    job_id_variable = "SLURM_JOB_ID"
    job_name_variable = "SLURM_JOB_NAME"
    array_id_variables = ("SLURM_ARRAY_JOB_ID",)
    task_variables = ("SLURM_ARRAY_TASK_ID",)
    step_pattern = r"\bsrun\b|oom.kill"
    _dialect = Sbatch()
    _rules = REFUSALS
    _choices = {
        Exit.INVALID_QUEUE: Choices(
            "partition", "unset SINFO_PARTITION; sinfo --noheader --format=%R"
        ),
        Exit.INVALID_ACCOUNT: Choices("account", f"{_ASSOCIATIONS} format=account", complete=False),
        Exit.INVALID_QOS: Choices("QOS", f"{_ASSOCIATIONS} format=qos", complete=False),
    }
    _cancel_is_done = rf"{_UNKNOWN_ID}|already completing"
    _allocations = SlurmAllocationSupport()
    _submits_in_place = True

    def submit_command(self, path: str, request: Request) -> str:
        return mark_start(sbatch_command(path, request, self._dialect.merge(request)))

    def _inherited(self, environment: Mapping[str, str], request: Request) -> tuple[str, ...]:
        return tuple(Sbatch().inherited(environment, request))

    def _own_units(self, setting: str, text: str) -> str:
        if setting == "time_limit" and re.fullmatch(r"\d+(:\d+)?", text.strip()):
            return f"{read_seconds(text)}s"
        if setting == "memory" and text.strip().isdecimal():
            return f"{int(text)}M" if int(text) else "--mem=0"  # That is all of a node's.
        return text

    def read_job_id(self, stdout: str) -> str | None:
        # Sites wrap sbatch, and not every wrapper passes --parsable on.
        found = re.findall(r"Submitted batch job (\d+)(?: on cluster (\S+))?", stdout)
        found = found or re.findall(r"^(\d+)(?:;(\S+))?\s*$", stdout, re.MULTILINE)
        return _join(*found[-1]) if found else None

    def find_command(self, request: Request) -> str:
        is_marked, clusters = bool(self._mark(request)), self._clusters(request)
        which = f"--name={quote((is_marked and request.name) or request.job_name)}"
        columns = "'%F|%k'" if is_marked else "%F"
        queues = [
            f'{_SQUEUE}{_on(c)} {which} --user="$(id -u)" --format={columns}' for c in clusters
        ]
        # sacct looks no further back than midnight unless it is told to.
        since = "--allocations --starttime=now-7days --format=JobID" + ",Comment" * is_marked
        return frame(*queues, *(f"{_SACCT}{_on(c)} {which} {since}" for c in clusters))

    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        clusters = self._clusters(request)
        replies = unframe(returncode, stdout, stderr, 2 * len(clusters))
        queues, accounts = replies[: len(clusters)], replies[len(clusters) :]
        found = {
            (_number(line.partition("|")[0]), cluster)
            for cluster, queue, account in zip(clusters, queues, accounts, strict=True)
            for line in _rows(queue.check()) + ([] if account.returncode else _rows(account))
            if self._mark(request) in line
        }
        # A site may have no accounting. But if it is only down, the job may be in it.
        for account in accounts:
            if not found and account.returncode and account.says(OUTAGE):
                raise account.error()
        return [_join(str(number), cluster) for number, cluster in sorted(found)]

    def status_command(self, job_ids: Sequence[str]) -> str:
        return frame(
            *(
                f"{_SQUEUE}{_on(cluster)} --jobs={quote(','.join(numbers))} {_COLUMNS}"
                for cluster, numbers in _by_cluster(job_ids).items()
            )
        )

    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        clusters = _by_cluster(job_ids)
        replies = unframe(returncode, stdout, stderr, len(clusters))

        def statuses() -> Iterator[tuple[str, JobStatus]]:
            for (cluster, numbers), reply in zip(clusters.items(), replies, strict=True):
                # squeue 22.05 fails for one unknown id, and says nothing of two.
                if len(numbers) == 1 and reply.says(_UNKNOWN_ID):
                    continue
                for line in _rows(reply.check()):
                    if len(row := line.split("|", 4)) != 5:
                        raise unexpected(line)
                    number, state, partitions, hostlist, reason = row
                    status = read_state(state, reason, hostlist, partitions)
                    yield _join(str(_number(number)), cluster), status

        return by_job(job_ids, statuses())

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        number, _, cluster = job_id.partition(";")
        names = (request.stdout or "slurm-%j.out", request.stderr)
        logs = " ".join(quote(name.replace("%j", number)) for name in names if name)
        about_job = quote(rf"error: .*(\*\*\* JOB {number} ON |StepId={number}\.)")
        return frame(
            f"{_SACCT}{_on(cluster)} --jobs={quote(number)} --format=JobID,State,ExitCode,NodeList",
            f"scontrol{_on(cluster)} --oneliner show job {quote(number)}",
            f'echo "uid=$(id -u)"; for log in {logs}; do tail -c 1000000 <"$log"; done'
            f" | grep -aE {about_job}",
        )

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        sacct, scontrol, log = unframe(returncode, stdout, stderr, 3)
        status = read_post_mortem(sacct, scontrol, log)
        if status.phase is Phase.ABSENT and not scontrol.says(_UNKNOWN_ID):
            scontrol.check()
        return status

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        commands = (
            f"{_SCANCEL}{_on(cluster)} {' '.join(map(quote, numbers))}"
            for cluster, numbers in _by_cluster(job_ids).items()
        )
        return frame(" && ".join(f"({command})" for command in commands))

    def probe_command(self) -> str:
        # Not `scontrol ping`, which fails where a backup controller is down.
        return "sinfo --noheader --summarize --format=%R"

    def _mark(self, request: Request) -> str:
        """What tells the job from others of its name, if it is a singleton. Else it is empty."""
        comment = UserOptions(self._dialect.merge(request)).value("--comment")
        return "".join(comment.rpartition(TOKEN_MARK)[1:]) if TOKEN_MARK in comment else ""

    def _clusters(self, request: Request) -> list[str]:
        return UserOptions(self._dialect.merge(request)).value("--clusters").split(",")


def _join(number: str, cluster: str) -> str:
    return f"{number};{cluster}" if cluster else number


def _on(cluster: str) -> str:
    return f" --clusters={quote(cluster)}" if cluster else ""


def _by_cluster(job_ids: Sequence[str]) -> dict[str, list[str]]:
    numbers: dict[str, list[str]] = {}
    for job_id in dict.fromkeys(job_ids):
        number, _, cluster = job_id.partition(";")
        numbers.setdefault(cluster, []).append(number)
    return numbers


def _rows(reply: Reply) -> list[str]:
    return [line for line in reply.lines if not line.startswith("CLUSTER: ")]


def _number(row_id: str) -> int:
    if not (number := base_id(row_id)).isdecimal():
        raise unexpected(row_id)
    return int(number)
