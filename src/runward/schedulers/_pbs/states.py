"""PBS's states, from `qstat -f`."""

import re

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import exited
from runward.schedulers._replies import Reply, unexpected
from runward.schedulers._tabular import first_match

Job = dict[str, str]

_OUT_OF_MEMORY = Exit.OUT_OF_MEMORY.because("the job ran out of memory")
_OUT_OF_TIME = Exit.OUT_OF_WALLTIME.because("the job reached its time limit")
_OVER_CPU = Exit.LIMIT_EXCEEDED.because("the job used more CPU than it asked for")
_NODE_FAILED = Exit.NODE_FAILURE.because("one of the job's nodes failed")
_NOT_LAUNCHED = Exit.LAUNCH_FAILED.because("PBS could not launch the job")
_CANCELLED = Exit.CANCELLED.because("the job was deleted")

# PBS Pro and Torque number their endings differently, and spell the attribute differently.
_ENDINGS = {
    "Exit_status": {
        **dict.fromkeys((-4, -14, -20), _NODE_FAILED),
        **dict.fromkeys((-24, -25, -28), _OVER_CPU),
        **dict.fromkeys((-26, -27), _OUT_OF_MEMORY),
        -29: _OUT_OF_TIME,
    },
    "exit_status": {-4: _NODE_FAILED, -10: _OUT_OF_MEMORY, -11: _OUT_OF_TIME, -12: _OVER_CPU},
}
_COMMENTED = (
    (_OUT_OF_TIME, r"walltime \S+ exceeded"),
    (_OUT_OF_MEMORY, r"mem \S+ exceeded|memory limit exceeded"),
    (Exit.PREEMPTED.because("the job was preempted"), r"preempted"),
    (_CANCELLED, r"terminated"),
)
_NEVER_RUNNABLE = (
    # PBS says this of a job that no node fits today, and a cluster that grows then adds one.
    (Exit.INVALID_RESOURCES, r"^Can Never Run(?!.*(Insufficient|Not enough))"),
    (Exit.LAUNCH_FAILED, r"too many failed attempts to run"),
)


def sequence_number(job_id: str) -> str:
    """Drop the server's name from an id, since commands differ in how much of it they print."""
    return re.split(r"[\[.@]", job_id)[0]


def read_jobs(reply: Reply) -> dict[str, Job]:
    """The attributes of each job, by its sequence number. A tab continues a long line."""
    blocks = re.split(r"^Job Id: *", reply.stdout.replace("\n\t", ""), flags=re.MULTILINE)[1:]
    return {
        sequence_number(block.partition("\n")[0].strip()): dict(
            re.findall(r"^ +([\w.]+) = (.*?)\s*$", block, re.MULTILINE)
        )
        for block in blocks
    }


def read_state(job: Job) -> JobStatus:
    state, comment = job.get("job_state", ""), job.get("comment", "")
    hosts = re.findall(r"([^+/]+)/[^+]*", job.get("exec_host", ""))
    nodes = tuple(dict.fromkeys(hosts))
    if state in ("Q", "H", "W", "T", "M"):
        if code := first_match(_NEVER_RUNNABLE, comment):
            cause = code.because(f"PBS took the job but can never run it: {comment}")
            return JobStatus(Phase.NEVER_RUNNABLE, comment, cause=cause)
        return JobStatus(Phase.WAITING, comment or ("held" if state == "H" else "queued"))
    if state in ("R", "B", "E", "S", "U"):
        reason = {"E": "exiting", "S": "suspended", "U": "suspended"}.get(state, "")
        return JobStatus(Phase.RUNNING, reason, nodes)
    if state in ("F", "C", "X"):
        return _ending(job, nodes)
    raise unexpected(f"a job in the state {state!r}")


def _ending(job: Job, nodes: tuple[str, ...]) -> JobStatus:
    cause = first_match(_COMMENTED, job.get("comment", ""))
    for attribute, endings in _ENDINGS.items():
        if not re.fullmatch(r"-?\d+", job.get(attribute, "")):
            continue
        status = int(job[attribute])
        if status < 0:
            cause = endings.get(status, cause or _NOT_LAUNCHED)
        elif status < 256 or not cause:
            # PBS adds 256 to a signal's number. With no comment, 271 may be qdel or a time limit.
            return exited(status - 128 if status > 256 else status, nodes)
    return JobStatus(Phase.ENDED, nodes=nodes, cause=cause)
