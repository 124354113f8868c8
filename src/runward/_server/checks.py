"""What `runward doctor` tries on a cluster's login node, and in a job."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from shlex import join, quote

import msgspec

from runward._backends.batch.settings import BatchSettings
from runward._backends.batch.small_jobs import cancel_small, submit_small
from runward._batch.runner import scheduler_for
from runward._model.errors import RunwardError
from runward._os.processes import python_command
from runward._protocol import remote as p
from runward._server.launching import as_from_here
from runward._store import caches, files
from runward._store.code.pickles import python_version
from runward._store.folder import storage
from runward._store.trying import try_storage

QUEUE_WAIT_S = 45.0
_IMPORTS = "import cloudpickle, msgspec, psutil"


def check(request: p.Check) -> Iterator[p.Finding]:
    yield p.Finding("ok", f"Python {python_version()} in {sys.executable}, with runward's packages")
    if request.python != python_version():
        yield p.Finding(
            "note",
            f"yours is Python {request.python}, so only scripts can run there. A function is sent "
            "as bytecode, which needs the same minor version",
        )
    if missing := [name for name in request.modules if find_spec(name) is None]:
        advice = "Install them there, or have `setup` activate the environment that has them."
        yield p.Finding("FAILED", f"the project's imports: it lacks {', '.join(missing)}\n{advice}")
    elif request.modules:
        yield p.Finding("ok", f"the project's imports: {', '.join(request.modules)}")
    try:
        try_storage(storage())
    except OSError as error:
        yield p.Finding("FAILED", f"runs in {storage()}: {error}\nGive the cluster a `workdir`.")
        return
    yield p.Finding("ok", f"runs in {storage()}")
    settings = msgspec.convert(as_from_here(request.backend), BatchSettings)
    with tempfile.TemporaryDirectory(
        dir=storage(), prefix=".doctor-", ignore_cleanup_errors=True
    ) as folder:
        try:
            yield from _in_a_job(settings, Path(folder))
        except RunwardError as error:
            yield p.Finding("FAILED", f"a small job: {error}")


def _in_a_job(settings: BatchSettings, folder: Path) -> Iterator[p.Finding]:
    (folder / "settings").write_bytes(msgspec.json.encode(settings))
    python, *call = python_command(__name__, folder)
    workers = join([*settings.launcher, settings.python, "-c", _IMPORTS])
    controller = join([python if settings.launcher else settings.python, *call])
    command = f"{workers} && {controller}; echo $? >{quote(str(folder / 'done'))}"
    job = submit_small(settings, folder / "runward-doctor.sh", command)
    if not isinstance(job, str):
        raise RunwardError(job.message)
    until = time.monotonic() + QUEUE_WAIT_S
    try:
        while not _text(folder / "done") and time.monotonic() < until:
            time.sleep(0.2)
    finally:
        if not _text(folder / "done"):
            cancel_small(settings, [job], None)
    if not (status := _text(folder / "done")):
        yield p.Finding(
            "note",
            f"a small job left no result within {QUEUE_WAIT_S:g} s: the queue is busy, or its "
            f"nodes don't see {storage()}. So it is not known whether jobs can submit",
        )
    elif status != "0":
        said = "\n".join(_text(folder / "runward-doctor.log").splitlines()[-5:])
        yield p.Finding("FAILED", f"Python on a compute node:\n{said}")
    else:
        yield p.Finding("ok", "a compute node sees the runs, and has that Python")
        if refusal := _text(folder / "refusal"):
            yield p.Finding(
                "note",
                f"jobs can't submit jobs ({refusal}). A run that needs further ones will wait for "
                "`runward resume`. With controllers_in_jobs = false, it keeps a controller on the "
                "login node instead",
            )
        else:
            yield p.Finding("ok", "jobs can submit jobs")


def _text(path: Path) -> str:
    return path.read_text(errors="replace").strip() if caches.exists(path) else ""


def main(folder: str) -> None:
    """In the job: try to submit another, and take it back."""
    settings = msgspec.json.decode(Path(folder, "settings").read_bytes(), type=BatchSettings)
    scheduler = scheduler_for(settings.cluster)
    own = os.environ.get(scheduler.job_id_variable, "")
    outside = {key: x for key, x in os.environ.items() if not scheduler._allocations.is_of_job(key)}
    try:
        job = submit_small(
            settings, Path(folder, "runward-try.sh"), ":", after=[own], environment=outside
        )
    except RunwardError as error:
        files.replace(Path(folder, "refusal"), str(error).encode())
        return
    if isinstance(job, str):
        cancel_small(settings, [job], outside)
    else:
        files.replace(Path(folder, "refusal"), job.message.encode())
