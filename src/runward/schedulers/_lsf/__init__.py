"""IBM Spectrum LSF 10.1. Built from the manuals: never run on a real one."""

import re
from collections.abc import Sequence
from shlex import join, quote

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import Request, by_job
from runward.schedulers._lsf.directives import Bsub
from runward.schedulers._lsf.refusals import REFUSALS
from runward.schedulers._lsf.states import FIELDS, read_history, read_row
from runward.schedulers._replies import Reply, frame, mark_start, unexpected, unframe
from runward.schedulers._tabular import Choices, TabularScheduler

# Left alone, LSF's commands try for ever while the master is down or the queue is full.
_ONCE = "LSB_NTRIES=1"
_NOT_FOUND = r"is not found|No (\w+ )?job found"


class Lsf(TabularScheduler):
    """Drives bsub, bjobs, bhist and bkill."""

    job_id_variable = "LSB_JOBID"
    job_name_variable = "LSB_JOBNAME"
    task_variables = ("LSB_JOBINDEX",)
    _dialect = Bsub()
    _rules = REFUSALS
    _choices = {
        Exit.INVALID_QUEUE: Choices("queue", f"{_ONCE} bqueues -w | awk 'NR > 1 {{ print $1 }}'")
    }
    _cancel_is_done = r"being terminated|already finished|No matching job|in progress"

    def submit_command(self, path: str, request: Request) -> str:
        # bsub reads directives only from its standard input. BSUB_QUIET would hide the id.
        return mark_start(f"unset BSUB_QUIET BSUB_STDERR; {_ONCE} bsub <{quote(path)}")

    def read_job_id(self, stdout: str) -> str | None:
        return match[1] if (match := re.search(r"Job <(\d+)> is submitted", stdout)) else None

    def find_command(self, request: Request) -> str:
        name = quote(_name(request))
        return frame(f"{_ONCE} bjobs -a -noheader -o jobid -J {name}", f"bhist -a -l -J {name}")

    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        recent, history = unframe(returncode, stdout, stderr, 2)
        found = _rows(recent)
        if not found and not recent.says(_NOT_FOUND):
            raise recent.error()
        for line in found:
            if not line.isdecimal():
                raise unexpected(line)
        return sorted({*found, *re.findall(r"^Job <(\d+)", history.stdout, re.M)}, key=int)

    def status_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"{_ONCE} bjobs -a -noheader -o {quote(FIELDS)} {join(job_ids)}")

    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        # bjobs may fail if any job has gone, so we go by whether it accounts for every one.
        (reply,) = unframe(returncode, stdout, stderr)
        statuses = by_job(job_ids, map(read_row, _rows(reply)))
        gone = set(re.findall(r"Job <(\d+)> is not found", reply.text))
        if any(s.phase is Phase.ABSENT and job_id not in gone for job_id, s in statuses.items()):
            raise reply.error()
        return statuses

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        # bhist reads the event log, which is slow, so it is only for jobs that bjobs has forgotten.
        job = quote(job_id)
        return frame(
            f'told=$({_ONCE} bjobs -a -l {job} 2>&1); echo "$told";'
            f" case $told in *'is not found'*) bhist -l {job};; esac"
        )

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        (reply,) = unframe(returncode, stdout, stderr)
        if f"Job <{job_id}" not in reply.stdout:
            raise reply.error()
        return read_history(reply.stdout)

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"{_ONCE} bkill {join(job_ids)}")

    def probe_command(self) -> str:
        # Not lsid, which asks another daemon than the one that takes jobs.
        return f"{_ONCE} bparams"


def _name(request: Request) -> str:
    """Return the job's name without the indices that make it an array."""
    return Request(name=(request.name or "").partition("[")[0], token=request.token).job_name


def _rows(reply: Reply) -> list[str]:
    return [line for line in reply.lines if not re.search(f"{_NOT_FOUND}|Please wait", line)]
