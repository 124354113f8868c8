"""No scheduler: the script starts at once, in the background. An id is PID-NAME@HOST.

It has the whole machine, so of a request's resources only the time limit has any effect.
"""

import re
from collections.abc import Iterator, Sequence
from shlex import join, quote

from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._direct import shell
from runward.schedulers._directives import Dialect, Option, UserOptions
from runward.schedulers._jobs import ABSENT, Request, exited
from runward.schedulers._replies import SchedulerError, frame, unexpected, unframe
from runward.schedulers._tabular import TabularScheduler

_JOB_ID = r"\d+-[\w.-]+@\S+"
_ENDINGS = {
    "cancelled": Exit.CANCELLED.because("the job was cancelled"),
    "timeout": Exit.OUT_OF_WALLTIME.because("the job reached its time limit"),
}


class Directives(Dialect):
    """`#DIRECT` lines, which only carry a request from `header` to `read_request`."""

    prefix = "#DIRECT"
    settings = {"-name": "name", "-seconds": "time_limit_s", "-o": "stdout", "-e": "stderr"}
    numbers = {"-seconds": int}

    def is_unsupported(self, option: Option) -> bool:
        return option.key not in self.settings

    def write(self, request: Request, given: UserOptions) -> Iterator[Option]:
        if (request.nodes or 1) > 1:
            raise UsageError(f"`direct` runs a job on one machine, not on {request.nodes} nodes")
        values = (request._given_name, request.time_limit_s, request.stdout, request.stderr)
        return self.options(dict(zip(self.settings, values, strict=True)))


class Direct(TabularScheduler):
    """Runs each job as a background process, under a supervisor that is written in shell."""

    job_id_variable = shell.VARIABLE
    _dialect = Directives()
    _rules = (
        (Exit.INVALID_SCRIPT, r"^cp: .*No such file"),
        (Exit.LAUNCH_FAILED, r"^can't write the output"),
    )

    def submit_command(self, path: str, request: Request) -> str:
        # Like a scheduler we run a copy, since sh reads a script as it goes.
        script = f"./{_record(request)}.sh"
        stdout = request.stdout or f"{request.job_name}.out"
        stderr = request.stderr or stdout
        limit = str(request.time_limit_s or "")
        arguments = [request.job_name, _record(request), script, stdout, stderr, limit]
        # The substitution ends when the supervisor has recorded its id and closed the pipe.
        return (
            "ps -o pid= -p $$ >/dev/null || exit\n"
            f"cp -- {quote(path)} {script} && chmod u+x {script} || exit\n"
            f"true >>{quote(stdout)} 2>>{quote(stderr)} ||"
            ' { echo "can\'t write the output" >&2; exit 1; }'
            f"{shell.DETACH}"
            f'echo "$(detach sh -c {quote(shell.SUPERVISOR)} runward-keeper {join(arguments)}'
            ' </dev/null 2>&1 &)"'
        )

    def read_job_id(self, stdout: str) -> str | None:
        return match[0] if (match := re.search(f"^{_JOB_ID}$", stdout, re.MULTILINE)) else None

    def find_command(self, request: Request) -> str:
        return _read_record(request)

    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        found = unframe(returncode, stdout, stderr)[0].check().lines[:1]
        if found and not re.fullmatch(_JOB_ID, found[0]):
            raise unexpected(found[0])
        return found

    def status_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"echo {shell.HOST}", shell.LIST_SUPERVISORS, shell.LIST_LIVE_JOBS)

    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        host, supervisors, jobs = (r.check() for r in unframe(returncode, stdout, stderr, 3))
        here = host.stdout.strip()
        live = {*(f"{each}@{here}" for each in supervisors.lines), *jobs.lines}
        for job_id in job_ids:
            if (there := job_id.partition("@")[2]) != here:
                raise SchedulerError(f"the job runs on {there}, which can't be seen from {here}")
        running = JobStatus(Phase.RUNNING, nodes=(here,))
        return {job_id: running if job_id in live else ABSENT for job_id in job_ids}

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        return _read_record(request)

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        nodes = (job_id.partition("@")[2],)
        match unframe(returncode, stdout, stderr)[0].check().lines:
            case [recorded, ending] if recorded == job_id and ending in _ENDINGS:
                return JobStatus(Phase.ENDED, nodes=nodes, cause=_ENDINGS[ending])
            case [recorded, ending] if recorded == job_id and ending.isdecimal():
                return exited(int(ending), nodes)
        return ABSENT

    def cancel_command(self, job_ids: Sequence[str]) -> str:
        return frame(f"""
            keepers=$({shell.LIST_SUPERVISORS}) || exit
            for id in {join(job_ids)}; do
                [ "${{id#*@}}" = "{shell.HOST}" ] || {{ echo "$id is elsewhere" >&2; exit 1; }}
                if printf '%s\\n' "$keepers" | grep -qxF "${{id%@*}}"
                then kill -TERM "${{id%%-*}}"; kill -CONT "${{id%%-*}}"
                else for pid in $({shell.LIST_JOB_PIDS}); do kill -KILL "$pid"; done
                fi 2>/dev/null
            done
            true
        """)

    def probe_command(self) -> str:
        return "ps -o pid= -p $$"


def _record(request: Request) -> str:
    return f".{request.job_name}.direct"


def _read_record(request: Request) -> str:
    record = quote(_record(request))
    return frame(f"[ ! -e {record} ] || cat {record}")
