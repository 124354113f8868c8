"""Grid Engine's states, from `qstat -xml`, `qstat -j` and `qacct -j`."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import exited
from runward.schedulers._replies import Reply, unexpected

_KILLED = 128 + 9


def read_queue(reply: Reply) -> list[dict[str, str]]:
    try:
        root = ElementTree.fromstring(reply.check().stdout.strip())
    except ElementTree.ParseError:
        raise unexpected(reply.text) from None
    jobs = [{field.tag: field.text or "" for field in job} for job in root.iter("job_list")]
    if root.tag != "job_info" or not all(job.get("JB_job_number", "").isdecimal() for job in jobs):
        raise unexpected(reply.text)
    return jobs


def read_errors(details: Reply) -> dict[str, str]:
    """Why each job is in the error state."""
    pairs = re.findall(r"^job_number: +(\d+)\s*\nerror reason +\d+: +(.*)", details.stdout, re.M)
    return {number: re.sub(r"^.*?\]: (error: )?", "", error) for number, error in pairs}


def read_state(job: dict[str, str], error: str | None) -> JobStatus:
    state = job.get("state", "")
    if not re.fullmatch(r"[dEhqrRsStTwNPx]+", state):
        raise unexpected(f"a job in the state {state!r}")
    if "E" in state:
        message = f"Grid Engine could not start the job ({state})" + (f": {error}" if error else "")
        return JobStatus(Phase.NEVER_RUNNABLE, state, cause=Exit.LAUNCH_FAILED.because(message))
    if "q" in state:
        return JobStatus(Phase.WAITING, f"{'held' if 'h' in state else 'queued'} ({state})")
    # Of a parallel job's hosts, qstat names the first.
    nodes = tuple(job.get("queue_name", "").split("@")[1:])
    return JobStatus(Phase.RUNNING, "" if state == "r" else state, nodes)


def read_accounts(reply: Reply) -> Iterator[dict[str, str]]:
    for block in re.split(r"^=+$", reply.stdout, flags=re.MULTILINE)[1:]:
        yield dict(re.findall(r"^(\w+) +(.*?) *$", block, re.MULTILINE))


def read_ending(record: dict[str, str], time_limit_s: int | None) -> JobStatus:
    """The `failed` codes are those of sge_status(5)."""
    failed, status, wallclock_s = (
        _number(record, key) for key in ("failed", "exit_status", "ru_wallclock")
    )
    nodes = tuple(record.get("hostname", "").split())
    if failed not in (0, 100) or status == _KILLED:
        code, message = _why(failed, time_limit_s is not None and wallclock_s >= time_limit_s)
        if failed:
            message += f" (failed {' '.join(record['failed'].split())})"
        if code is not None:
            return JobStatus(Phase.ENDED, nodes=nodes, cause=code.because(message))
    return exited(status, nodes)


def _why(failed: int, overdue: bool) -> tuple[Exit | None, str]:
    if overdue and failed in (0, 37, 100):
        return Exit.OUT_OF_WALLTIME, "the job reached its time limit"
    if failed == 37:
        return Exit.LIMIT_EXCEEDED, "the job reached a limit on its time or memory"
    if failed == 100:
        # Grid Engine 8.1.9 records the same for qdel as for any other SIGKILL.
        return Exit.CANCELLED, "the job was killed, by qdel or by the system"
    if failed in (18, 19, 20, 21, 22):
        return Exit.NODE_FAILURE, "Grid Engine lost track of the job on its host"
    if failed in (24, 25):
        return Exit.PREEMPTED, "the job was taken off its host"
    if failed in (0, 12, 13, 14, 15, 16):  # from 12: after the job, in pe_stop or the epilog
        return None, ""
    return Exit.LAUNCH_FAILED, "Grid Engine could not run the job"


def _number(record: dict[str, str], key: str) -> int:
    if not (match := re.match(r"\d+", record.get(key, ""))):
        raise unexpected(f"an accounting record without {key}")
    return int(match[0])
