"""A plugin's pairs of methods, joined by something that runs commands."""

import secrets
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runward import schedulers
from runward.schedulers import ExitCode, JobStatus, Phase, Request
from support import eventually

Answer = tuple[int, str, str]
Shell = Callable[[str, Path], subprocess.CompletedProcess[str]]


def local_shell(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["sh", "-c", command], cwd=folder, capture_output=True, text=True, timeout=60
    )


def framed(*answers: Answer) -> Answer:
    """What a query prints when its commands answer so."""

    def stream(index: int) -> str:
        return "".join(f"--runward--begin\n{a[index]}--runward--end {a[0]}\n" for a in answers)

    return 0, stream(1), stream(2)


class Driver:
    def __init__(self, name: str, shell: Shell, folder: Path) -> None:
        self.scheduler = schedulers.get(name)
        self.shell = shell
        self.folder = folder
        self.requests: dict[str, Request] = {}
        self.last_answer: Answer = (0, "", "")

    def ask(self, command: str) -> Answer:
        done = self.shell(command, self.folder)
        self.last_answer = done.returncode, done.stdout, done.stderr
        return self.last_answer

    def write(self, script: str, **settings: Any) -> Request:
        """Write job.sh, with its output going to TOKEN.log."""
        token = secrets.token_hex(4)
        request = replace(Request(name="test", token=token, stdout=f"{token}.log"), **settings)
        header = self.scheduler.header(request, script)
        body = "".join(line for line in script.splitlines(True) if not line.startswith("#"))
        (self.folder / "job.sh").write_text(f"{header}{body}\n")
        (self.folder / "job.sh").chmod(0o644)
        return self.scheduler.read_request(header)

    def submit(self, request: Request) -> str | ExitCode:
        answer = self.ask(self.scheduler.submit_command("job.sh", request))
        return self.scheduler.parse_submit_output(*answer, request=request)

    def start(self, script: str, **settings: Any) -> str:
        request = self.write(script, **settings)
        job_id = self.submit(request)
        assert isinstance(job_id, str), job_id
        self.requests[job_id] = request
        return job_id

    def refusal(self, script: str = "true", **settings: Any) -> ExitCode:
        """A refusal, with the valid choices if there are any."""
        request = self.write(script, **settings)
        refusal = self.submit(request)
        assert isinstance(refusal, ExitCode), refusal
        if not (command := self.scheduler.choices_command(refusal, request)):
            return refusal
        answer = self.ask(command)
        return self.scheduler.parse_choices_output(*answer, refusal=refusal, request=request)

    def find(self, request: Request) -> list[str]:
        answer = self.ask(self.scheduler.find_command(request))
        return self.scheduler.parse_find_output(*answer, request=request)

    def statuses(self, *job_ids: str) -> dict[str, JobStatus]:
        answer = self.ask(self.scheduler.status_command(job_ids))
        return self.scheduler.parse_status_output(*answer, job_ids=job_ids)

    def until(self, job_id: str, *phases: Phase, timeout_s: float = 60.0) -> JobStatus:
        def reached() -> JobStatus | None:
            status = self.statuses(job_id)[job_id]
            return status if status.phase in phases else None

        return eventually(reached, f"job {job_id} to be {' or '.join(phases)}", timeout_s)

    def ending(self, job_id: str, timeout_s: float = 60.0) -> JobStatus:
        """Wait for the job to leave, and then for its record."""

        def recorded() -> JobStatus | None:
            request = self.requests[job_id]
            answer = self.ask(self.scheduler.post_mortem_command(job_id, request))
            status = self.scheduler.parse_post_mortem_output(
                *answer, job_id=job_id, request=request
            )
            return status if status.phase is Phase.ENDED else None

        self.until(job_id, Phase.ENDED, Phase.ABSENT, timeout_s=timeout_s)
        return eventually(recorded, f"a record of job {job_id}")

    def cancel(self, *job_ids: str) -> None:
        self.scheduler.parse_cancel_output(*self.ask(self.scheduler.cancel_command(job_ids)))

    def probe(self) -> None:
        self.scheduler.parse_probe_output(*self.ask(self.scheduler.probe_command()))

    def log(self, job_id: str) -> str:
        path = self.folder / (self.requests[job_id].stdout or "")
        return path.read_text() if path.exists() else ""

    def until_logged(self, job_id: str, text: str) -> None:
        eventually(lambda: text in self.log(job_id), f"job {job_id} to print {text!r}")


def drive(name: str, cluster: Any, folder_name: str = "job") -> Driver:
    """A driver in a new folder of a sandbox."""
    folder = cluster.folder() / folder_name
    cluster.run("mkdir", folder)
    return Driver(name, lambda command, cwd: cluster.run("sh", "-c", command, cwd=cwd), folder)
