"""Jobs that hold no workers, and are as small as the site allows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from runward._backends.batch.settings import BatchSettings
from runward._backends.batch.sizing import stated_in
from runward._batch.inside import NO_SUBMITS
from runward._batch.runner import scheduler_for
from runward._batch.shell import quoted
from runward._batch.transport import run_now
from runward._core.handover import FOLLOW_UP_LIMIT_S
from runward._model.exit_codes import ExitCode
from runward._store import files
from runward.schedulers import Request, SchedulerError

Environment = Mapping[str, str] | None


def submit_small(
    settings: BatchSettings,
    script: Path,
    command: str,
    *,
    after: Sequence[str] = (),
    environment: Environment = None,
) -> str | ExitCode:
    """Submit a command, behind set-up lines that may fail. Returns the job's id, or the refusal.

    The job asks for the site's minimum. If that is refused, it asks as the run's other jobs do.
    """
    scheduler, stated = scheduler_for(settings.cluster), stated_in(settings)
    support, log = scheduler._allocations, f"{script.stem}.log"
    smallest = Request(
        name=script.stem,
        time_limit_s=min(stated.time_limit_s or FOLLOW_UP_LIMIT_S, FOLLOW_UP_LIMIT_S),
        queue=stated.queue,
        account=stated.account,
        qos=stated.qos,
        stdout=log,
        stderr=log,
        workdir=".",
        shell="/bin/bash",
        requeue=True,
        directives=support.placing(settings.directives, after),
    )
    if after and (asking := support.minimums_command(after[-1])):
        with suppress(SchedulerError):
            smallest = support.raised_to(run_now(asking, environment, 10), smallest)
    as_others = replace(smallest, nodes=1, directives=(*settings.directives, *smallest.directives))
    body = "".join(f"eval {quoted(line)}\n" for line in settings.setup) + f"{command}\n"
    for request in (smallest, as_others, replace(as_others, gpus=1)):
        files.replace(script, (scheduler.header(request) + body).encode(errors="surrogateescape"))
        submit = scheduler.submit_command(script.name, request)
        reply = run_now(f"cd -- {quote(str(script.parent))} || exit\n{submit}", environment)
        answer = scheduler.parse_submit_output(*reply, request=request)
        if isinstance(answer, str) or answer.status in NO_SUBMITS:
            break
    return answer


def cancel_small(settings: BatchSettings, ids: Iterable[str], environment: Environment) -> None:
    """One that is missed finds nothing to do, and ends by itself."""
    with suppress(SchedulerError):
        run_now(scheduler_for(settings.cluster).cancel_command(list(ids)), environment, 20)
