"""Slurm's states, from the queue and from the records that a job leaves."""

import re

from msgspec.structs import replace

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import ABSENT, by_job, exited
from runward.schedulers._replies import Reply, unexpected
from runward.schedulers._slurm.hostlist import expand
from runward.schedulers._slurm.refusals import NEVER_RUNNABLE
from runward.schedulers._tabular import first_match

_WAITING = r"PENDING|CONFIGURING|REQUEUE(D|_FED|_HOLD)|RESV_DEL_HOLD|SPECIAL_EXIT|EXPEDITING"
_ENDED = {
    "COMPLETED": (Exit.SUCCESS, "the job completed"),
    "FAILED": (Exit.NONZERO_EXIT, "the job failed"),
    "OUT_OF_MEMORY": (Exit.OUT_OF_MEMORY, "the job ran out of memory"),
    "TIMEOUT": (Exit.OUT_OF_WALLTIME, "the job reached its time limit"),
    "DEADLINE": (Exit.LIMIT_EXCEEDED, "the job could not meet its deadline"),
    "NODE_FAIL": (Exit.NODE_FAILURE, "one of the job's nodes failed"),
    "BOOT_FAIL": (Exit.NODE_FAILURE, "one of the job's nodes failed to boot"),
    "PREEMPTED": (Exit.PREEMPTED, "the job was preempted"),
    "CANCELLED": (Exit.CANCELLED, "the job was cancelled"),
}
_NOT_LAUNCHED = Exit.LAUNCH_FAILED.because(
    "Slurm could not launch the job; most often, its output file can't be written from the node"
)
# For its first second, Slurm 22.05 gives this reason for a job that is merely too long, too.
_EXPLAINED = {
    "PartitionConfig": "it is too long or too large for the partition (PartitionConfig)",
    "PartitionTimeLimit": "it is longer than the partition allows (PartitionTimeLimit)",
}
_LOGGED = (
    ("TIMEOUT", r"DUE TO TIME LIMIT"),
    ("PREEMPTED", r"DUE TO PREEMPTION"),
    ("NODE_FAIL", r"DUE TO NODE FAILURE"),
    ("CANCELLED", r"CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*"),
    ("OUT_OF_MEMORY", r"oom.kill event"),
)


def base_id(row_id: str) -> str:
    """The job that a row is part of: 5 for the task 5_1, the component 5+1 and the step 5.batch."""
    return re.split(r"[_+.]", row_id)[0]


def read_state(state: str, reason: str, hostlist: str, partitions: str = "") -> JobStatus:
    name, _, canceller = state.partition(" by ")
    reason = "" if reason == "None" else reason
    nodes = expand(hostlist)
    # A job that may run in several partitions shows its reason for just one of them.
    if (
        name == "PENDING"
        and "," not in partitions
        and (code := first_match(NEVER_RUNNABLE, reason))
    ):
        why = _EXPLAINED.get(reason, reason)
        cause = code.because(f"Slurm took the job but can never run it: {why}")
        return JobStatus(Phase.NEVER_RUNNABLE, reason, cause=cause)
    if re.fullmatch(_WAITING, name):
        return JobStatus(Phase.WAITING, reason if name == "PENDING" else name)
    if not re.fullmatch(r"[A-Z_]{4,}", name):
        raise unexpected(state)
    # A REVOKED job runs on another cluster of a federation. Any state that is new to us may have
    # processes too, and must not fail a query that is about other jobs as well.
    if name not in _ENDED:
        return JobStatus(Phase.RUNNING, "" if name == "RUNNING" else name, nodes)
    if name == "FAILED" and reason == "JobLaunchFailure":
        return JobStatus(Phase.ENDED, nodes=nodes, cause=_NOT_LAUNCHED)
    code, message = _ENDED[name]
    cause = code.because(f"{message} by uid {canceller}" if canceller else message)
    return JobStatus(Phase.ENDED, nodes=nodes, cause=cause)


def read_post_mortem(sacct: Reply, scontrol: Reply, log: Reply) -> JobStatus:
    """Combine three sources, since accounting lags or is absent, and slurmctld soon forgets."""
    rows = [row for line in sacct.lines if len(row := line.split("|")) == 4]
    accounted = [_record(*row[1:]) for row in rows if "." not in row[0]]
    remembered = [
        _record(*(_field(line, key) for key in ("JobState", "ExitCode", "NodeList")))
        for line in scontrol.lines
        if line.startswith("JobId=")
    ]
    if any(status.phase is not Phase.ENDED for status in remembered):
        return ABSENT
    ended = [status for status in accounted + remembered if status.phase is Phase.ENDED]
    logged = first_match(_LOGGED, log.stdout)
    if not ended:
        return read_state(logged, "", "") if logged else ABSENT
    status = by_job([""], (("", record) for record in ended))[""]
    # A grace time begins with a signal to the steps alone, and the script may then exit as usual.
    if status.exit_status is not None and re.search(r" PreemptTime=\d", scontrol.stdout):
        return read_state("PREEMPTED", "", ",".join(status.nodes))
    owner = re.match(r"uid=(\d+)", log.stdout.strip())
    canceller = re.search(r"\|CANCELLED by (\d+)\|", sacct.stdout)
    if owner and canceller and status.cause and status.cause.status == Exit.CANCELLED:
        return replace(status, cancelled_by_other=canceller[1] != owner[1])
    # In Slurm 22.05, a step that runs out of memory leaves the job FAILED, or even COMPLETED.
    starved = logged == "OUT_OF_MEMORY" or any(row[1] == "OUT_OF_MEMORY" for row in rows)
    if starved and status.exit_status is not None:
        return replace(status, cause=Exit.OUT_OF_MEMORY.because("a job step ran out of memory"))
    return status


def _record(state: str, exit_code: str, hostlist: str) -> JobStatus:
    status = read_state(state, "", hostlist)
    numbers = re.fullmatch(r"(\d+):(\d+)", exit_code)
    if state not in ("COMPLETED", "FAILED") or not numbers:
        return status
    code, signal = map(int, numbers.groups())
    # Slurm 22.05 files its own error 4021, "Slurmd could not connect IO", as if it were signal 53.
    if signal == 53:
        return replace(status, cause=_NOT_LAUNCHED)
    if state == "FAILED" and not (code or signal):
        return status
    return exited(128 + signal if signal else code, status.nodes)


def _field(line: str, key: str) -> str:
    return match[1] if (match := re.search(rf" {key}=(\S*)", line)) else ""
