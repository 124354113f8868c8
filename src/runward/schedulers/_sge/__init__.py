"""Grid Engine, as tested on Son of Grid Engine 8.1.9."""

import re
from collections.abc import Sequence
from shlex import join, quote

from runward._model.exit_codes import Exit, ExitCode
from runward._model.jobs import JobStatus
from runward.schedulers._jobs import Request, by_job
from runward.schedulers._replies import frame, mark_start, unframe, unframed
from runward.schedulers._sge.directives import Qsub
from runward.schedulers._sge.refusals import REFUSALS
from runward.schedulers._sge.states import (
    read_accounts,
    read_ending,
    read_errors,
    read_queue,
    read_state,
)
from runward.schedulers._tabular import Choices, TabularScheduler

# qstat has states only for a user's jobs, not for a list of ids. We name the user and the states
# because ~/.sge_qstat may name others.
_QSTAT = 'qstat -xml -u "$(id -un)" -s'

# Grid Engine 8.1.9 would write the path into a file of settings, which it reads line by line.
_CHECK_FOLDER = """case $(pwd -P) in *'
'*)
    printf >&2 '%s %s\\n' "Grid Engine can't run a job in a folder with a line break" \\
        "in its path: set the cluster's workdir"
    exit 1
esac
"""

# Where `-w e` would refuse a good job, ask for the reasons, and refuse only for lasting ones.
_VERIFY = """verdict=$(qsub -w v {script} 2>&1)
case $verdict in
*'has been submitted'*) printf '%s\\n' "$verdict"; exit ;;
*'because of cluster queue'*'no suitable queues'*)
    printf '%s\\n' "$verdict" |
        grep -qvE 'because of cluster queue|hard queue list|no suitable queues|^Exiting' ||
        {{ printf '%s\\n' "$verdict" >&2; exit 1; }}
esac
"""


class GridEngine(TabularScheduler):
    """Drives qsub, qstat, qacct and qdel."""

    job_id_variable = "JOB_ID"
    job_name_variable = "JOB_NAME"
    task_variables = ("SGE_TASK_ID",)
    _dialect = Qsub()
    _rules = REFUSALS
    _choices = {
        Exit.INVALID_QUEUE: Choices("queue", "qconf -sql"),
        Exit.INVALID_ACCOUNT: Choices("project", "qconf -sprjl"),
    }
    _cancel_is_done = r"does not exist|for deletion|has deleted|already in deletion"

    def submit_command(self, path: str, request: Request) -> str:
        script = quote(f"./{path}" if path.startswith("-") else path)
        is_verified = any(directive.startswith("-w ") for directive in request.directives)
        check = "" if is_verified else _VERIFY.format(script=script)
        return mark_start(f"{_CHECK_FOLDER}{check}qsub {script}")

    def read_job_id(self, stdout: str) -> str | None:
        found = re.findall(r"Your job(?:-array)? (\d+)\S* \(.*has been submitted", stdout)
        found = found or re.findall(r"^(\d+)(?:\.\d+-\d+:\d+)?\s*$", stdout, re.MULTILINE)  # -terse
        return found[-1] if found else None

    def _suspects(self, refusal: ExitCode) -> str:
        if "no suitable queues" in refusal.message:
            return "time_limit_s cpus gpus memory_mb queue avoid_nodes"
        return super()._suspects(refusal)

    def find_command(self, request: Request) -> str:
        # In the order in which a job moves, so that it can't slip between two lists. The "zombies"
        # are the last jobs to have ended: they cover the seconds until accounting is written.
        return frame(f"{_QSTAT} a", f"{_QSTAT} z", f"qacct -j {quote(request.job_name)}")

    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        live, zombies, accounts = unframe(returncode, stdout, stderr, 3)
        jobs = read_queue(live) + ([] if zombies.returncode else read_queue(zombies))
        found = {job["JB_job_number"] for job in jobs if job.get("JB_name") == request.job_name}
        found |= {
            record["jobnumber"] for record in read_accounts(accounts) if "jobnumber" in record
        }
        return sorted(found, key=int)

    def status_command(self, job_ids: Sequence[str]) -> str:
        # The second qstat runs only when a job is in the error state, to ask why.
        errors = f"qstat -j {quote(','.join(job_ids))} | grep -E '^(job_number|error reason)'"
        return f"jobs=$({_QSTAT} a); listed=$?; " + frame(
            'printf "%s\\n" "$jobs"; exit $listed', f"case $jobs in *'<state>E'*) {errors};; esac"
        )

    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        queue, details = unframe(returncode, stdout, stderr, 2)
        if queue.returncode:
            raise unframed(queue.returncode, stdout, stderr).error()
        errors, wanted = read_errors(details), set(job_ids)
        jobs = ((job["JB_job_number"], job) for job in read_queue(queue))
        rows = ((n, read_state(job, errors.get(n))) for n, job in jobs if n in wanted)
        return by_job(job_ids, rows)

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        return frame(f"qacct -j {quote(job_id)}")

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        (reply,) = unframe(returncode, stdout, stderr)
        # Ids wrap around, and the accounts keep the earlier jobs that had them.
        records = [
            record
            for record in read_accounts(reply)
            if not (request.name or request.token)
            or record.get("jobname") in (request.name, request.job_name)
        ]
        latest = {record.get("taskid"): record for record in records}
        endings = ((job_id, read_ending(r, request.time_limit_s)) for r in latest.values())
        return by_job([job_id], endings)[job_id]

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"qdel {join(job_ids)}")

    def probe_command(self) -> str:
        return "qconf -sql"
