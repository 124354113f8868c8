"""PBS Pro and OpenPBS, with Torque's replies. Built from the manuals: never run on a real one."""

import re
from collections.abc import Sequence
from shlex import join, quote

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import ABSENT, Request
from runward.schedulers._pbs.directives import Qsub
from runward.schedulers._pbs.refusals import REFUSALS
from runward.schedulers._pbs.states import read_jobs, read_state, sequence_number
from runward.schedulers._replies import frame, mark_start, unexpected, unframe
from runward.schedulers._tabular import OUTAGE, Choices, TabularScheduler

_JOB_ID = r"\d+(?:\[\])?(?:\.[A-Za-z0-9][\w.-]*)?"
_UNKNOWN = r"Unknown Job Id(?: Error)? (\d+)"
_FINISHED = r"(?<!\S)(\d+)\S* Job has finished"


class Pbs(TabularScheduler):
    """Drives qsub, qstat and qdel. `-x` is history to PBS Pro but XML to Torque, so may fail."""

    job_id_variable = "PBS_JOBID"
    job_name_variable = "PBS_JOBNAME"
    task_variables = ("PBS_ARRAY_INDEX", "PBS_ARRAYID")
    _dialect = Qsub()
    _rules = REFUSALS
    _choices = {Exit.INVALID_QUEUE: Choices("queue", "qstat -Q -f | sed -n 's/^Queue: //p'")}
    _cancel_is_done = r"Unknown Job Id|Job has finished|nonexistent job id|invalid for state of job"

    def submit_command(self, path: str, request: Request) -> str:
        return mark_start(f"qsub {quote(f'./{path}' if path.startswith('-') else path)}")

    def read_job_id(self, stdout: str) -> str | None:
        found = re.findall(rf"^({_JOB_ID})\s*$", stdout, re.MULTILINE)
        return found[-1] if found else None

    def find_command(self, request: Request) -> str:
        which = f'-N {quote(request.job_name)} -u "$(id -un)"'
        return frame(f"qselect {which}", f"qselect -x {which}")

    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        live, history = unframe(returncode, stdout, stderr, 2)
        found = live.check().lines + ([] if history.returncode else history.lines)
        if not found and history.says(f"cannot connect|{OUTAGE}"):
            raise history.error()
        for line in found:
            if not re.fullmatch(_JOB_ID, line):
                raise unexpected(line)
        return sorted(set(found), key=lambda job_id: int(sequence_number(job_id)))

    def status_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"qstat -f {join(job_ids)}")

    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        # qstat fails if any job has gone, so we go by whether it accounts for every one.
        (reply,) = unframe(returncode, stdout, stderr)
        known = {
            **dict.fromkeys(re.findall(_UNKNOWN, reply.stderr), ABSENT),
            **dict.fromkeys(re.findall(_FINISHED, reply.stderr), JobStatus(Phase.ENDED)),
            **{number: read_state(job) for number, job in read_jobs(reply).items()},
        }
        if not all(sequence_number(job_id) in known for job_id in job_ids):
            raise reply.error()
        return {job_id: known[sequence_number(job_id)] for job_id in job_ids}

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        return frame(f"qstat -f -x {quote(job_id)}", f"qstat -f {quote(job_id)}")

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        history, live = unframe(returncode, stdout, stderr, 2)
        if job := (read_jobs(live) | read_jobs(history)).get(sequence_number(job_id)):
            status = read_state(job)
            return status if status.phase is Phase.ENDED else ABSENT
        if not live.says(_UNKNOWN):
            raise (history if history.returncode else live).error()
        return ABSENT

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"qdel {join(job_ids)}")

    def probe_command(self) -> str:
        return "qstat -B"
