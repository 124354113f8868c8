"""The interface of a scheduler plugin."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from runward._model.errors import UsageError
from runward._model.exit_codes import Exit, ExitCode
from runward._model.jobs import JobStatus
from runward.schedulers._allocations import AllocationSupport
from runward.schedulers._jobs import ABSENT, Request
from runward.schedulers._replies import QueueFull, Reply, after_start, summary


class Scheduler(ABC):
    """Builds a batch scheduler's commands and parses their replies. It never runs them itself.

    Methods come in pairs. `x_command` returns a command for `sh -c`, to be run in the job's folder;
    those about several jobs, and the probe, run anywhere. `parse_x_output` takes its exit status
    and its two streams, and raises `SchedulerError` unless they hold an answer that it understands.

    Only the abstract methods are required of a plugin.
    """

    job_id_variable: ClassVar[str]
    """The environment variable in which a job finds its id, less any `;cluster`."""

    job_name_variable: ClassVar[str] = ""
    """The environment variable in which a job finds its name."""

    array_id_variables: ClassVar[tuple[str, ...]] = ()
    """Where an array's tasks find the array's id, if each task has an id of its own."""

    task_variables: ClassVar[tuple[str, ...]] = ()
    """Where an array's task finds its index. The first that is set counts."""

    step_pattern: ClassVar[str] = ""
    """A job whose script or output matches can fail in part, so it always gets a post-mortem."""

    _allocations: ClassVar[AllocationSupport] = AllocationSupport()
    _submits_in_place: ClassVar[bool] = False
    """True if `submit_command` makes use of an `InPlaceRequest`."""

    def __init__(self, *, refusals: Iterable[str] = (), queue_full: Iterable[str] = ()) -> None:
        self._site_refusals = _compile(refusals)
        self._site_queue_full = _compile(queue_full)

    @abstractmethod
    def header(self, request: Request, script: str = "") -> str:
        """The first lines of a job script: `#!` and the directives.

        The request's settings win over its `directives`, which win over those in `script`. Raises
        `UsageError` for what the scheduler can't be told.
        """

    @abstractmethod
    def read_request(self, script: str) -> Request:
        """A script's directives as written, and the settings that they plainly state."""

    def read_directives(self, directives: Sequence[str]) -> Request:
        """Like `read_request`, for directives that stand alone, with or without their prefix."""
        return self.read_request(self.header(Request(directives=tuple(directives))))

    def _inherited(self, environment: Mapping[str, str], request: Request) -> tuple[str, ...]:
        """The directives that variables stand for, where the request leaves the matter open."""
        return ()

    def _own_units(self, setting: str, text: str) -> str:
        """Spell out a time or a size that only this scheduler's conventions give a unit.

        A size that only a directive can say comes back as that directive.
        """
        return text

    @abstractmethod
    def submit_command(self, path: str, request: Request) -> str:
        """Submit the script at `path`. The request is what `read_request` finds in it."""

    def parse_submit_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request | None = None
    ) -> str | ExitCode:
        """Return the job's id, or the refusal if it is no use submitting again.

        Raises `QueueFull`, or else `SchedulerError`, after which the job may have been accepted.
        """
        reply = Reply(returncode, after_start(stdout), after_start(stderr))
        # An accepted job may come with banners, warnings and even "error".
        if job_id := self.read_job_id(reply.stdout):
            return job_id
        if returncode < 0:  # The command was killed, so its output may be incomplete.
            raise reply.error()
        if any(map(reply.says, self._site_queue_full)):
            raise QueueFull(summary(reply.text))
        refusal: Exit | None
        if any(map(reply.says, self._site_refusals)):
            refusal = Exit.REFUSED_BY_SITE
        elif returncode == 127 and reply.says(r"not found|No such file"):
            refusal = Exit.SCHEDULER_MISSING
        else:
            refusal = self.read_refusal(reply.text)
        if refusal is None:
            raise reply.error()
        code = refusal.because(summary(reply.text))
        return self.blame(code, request) if request else code

    @abstractmethod
    def read_job_id(self, stdout: str) -> str | None:
        """The id in the reply to a submission, if it has one."""

    @abstractmethod
    def read_refusal(self, text: str) -> Exit | None:
        """The kind of refusal that a reply tells of, or None if in doubt. May raise `QueueFull`."""

    def blame(self, refusal: ExitCode, request: Request) -> ExitCode:
        """The refusal, or the cause of a job that can never run, naming the directives at fault."""
        return refusal

    def choices_command(self, refusal: ExitCode, request: Request) -> str | None:
        """Ask what would have been valid. None if there is nothing to ask about this refusal."""
        return None

    def parse_choices_output(
        self, returncode: int, stdout: str, stderr: str, *, refusal: ExitCode, request: Request
    ) -> ExitCode:
        """Return the refusal with the valid choices added, or as it is. This never raises."""
        return refusal

    @abstractmethod
    def find_command(self, request: Request) -> str:
        """Look for jobs with the request's `job_name`, ended ones too where the scheduler can."""

    @abstractmethod
    def parse_find_output(
        self, returncode: int, stdout: str, stderr: str, *, request: Request
    ) -> list[str]:
        """Return the ids of the jobs that were found, oldest first."""

    @abstractmethod
    def status_command(self, job_ids: Sequence[str]) -> str:
        """Ask about one job or more, all at once."""

    @abstractmethod
    def parse_status_output(
        self, returncode: int, stdout: str, stderr: str, *, job_ids: Sequence[str]
    ) -> dict[str, JobStatus]:
        """A status for every id."""

    def post_mortem_command(self, job_id: str, request: Request) -> str:
        """Ask how a job ended. It costs the scheduler more than a status does."""
        return "true"

    def parse_post_mortem_output(
        self, returncode: int, stdout: str, stderr: str, *, job_id: str, request: Request
    ) -> JobStatus:
        """ENDED with the cause, or ABSENT if no end is on record. Records can be seconds late."""
        return ABSENT

    @abstractmethod
    def cancel_command(self, job_ids: Sequence[str]) -> str:
        """Ask for jobs to be ended. Only their status tells when they are gone."""

    @abstractmethod
    def parse_cancel_output(self, returncode: int, stdout: str, stderr: str) -> None:
        """A job that had ended already is no error."""

    @abstractmethod
    def probe_command(self) -> str:
        """A cheap command that exits 0 only if the scheduler answers."""

    def parse_probe_output(self, returncode: int, stdout: str, stderr: str) -> None:
        Reply(returncode, stdout, stderr).check()


def _compile(patterns: Iterable[str]) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            compiled.append(re.compile(pattern, re.MULTILINE))
        except re.error as error:
            raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
        if compiled[-1].search(""):
            raise UsageError(f"the pattern {pattern!r} matches an empty reply, which says nothing")
    return compiled
