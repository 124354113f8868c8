"""The batch job."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from runward._batch import wrapper
from runward._batch.runner import scheduler_for
from runward._batch.settings import (
    defaults,
    find_cluster,
    lines_of,
    setup_lines,
    stated,
    with_inherited,
)
from runward._model.errors import RunBusyError, UsageError
from runward._model.jobs import Submission
from runward._model.retry import RetryPolicy
from runward._model.spec import BackendSpec, JobSpec
from runward._model.states import State
from runward._store.chains import redone_since
from runward._store.folder import StrPath, folder_for, is_run
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values.arguments import filled, tag_list, texts, whole
from runward._values.units import parse_size_mb
from runward._values.unsupported import unsupported
from runward.backends import Cluster, Local
from runward.backends._cluster import OTHER_WORDS, Duration, cluster_spec, seconds
from runward.jobs._parts import (
    check_command,
    check_outputs,
    contents_of,
    find_inputs,
    ignored_directives,
    read_script,
)
from runward.runs import Run
from runward.runs._chains import After, references
from runward.runs._reading import say
from runward.runs._result import Result, result_of


@unsupported(
    **OTHER_WORDS,
    mem="it is called 'memory'",
    on="it is called 'backend'",
    cluster="it is called 'backend'",
    command="give it as the first argument, in a list",
    run_config="give name, storage_path and backend to the Job itself",
)
class Job:
    """A script or a command for a batch scheduler. What is set here wins over its directives.

    It runs in the current directory, as under `sbatch`. If it has inputs, or its cluster has a
    host, it runs in a folder of its own, with copies of the inputs.

    Args:
        script: The path of a script, or a command as a list of words.
        backend: A `Cluster`, the name of one in `runward.toml`, or a scheduler's name.
        args: The script's arguments.
        name: The run's name. If the same job is live under it, that is adopted.
        storage_path: The folder of runs: by default `RUNWARD_STORAGE`, or `~/runward_results`.
        nodes: How many machines.
        tasks: How many processes, in all.
        cpus: For each task.
        gpus: On each node.
        memory: On each node, such as "4G".
        time_limit: Such as "90m", "1h30m" or "1-12:00:00".
        queue: The queue or partition.
        account: Who pays.
        qos: The quality of service.
        directives: Further options, in the scheduler's own words.
        setup: Shell lines to run first, after the cluster's. If one fails, so does the job.
        inputs: Files and folders to copy to the job.
        outputs: Files and folders, with wildcards, to copy back to `outputs` in the run's folder.
        max_failures: How often it is submitted again after losing a node. -1 is no limit.
        max_preemption_failures: The same, after being preempted.
        max_continuations: The same, after reaching its time limit.
        retry_on: Exit codes that also deserve another try, out of `max_failures`.
        after: Runs that must have finished before it is submitted.
        tags: As in `RunConfig`.
    """

    def __init__(
        self,
        script: StrPath | Sequence[StrPath],
        *,
        backend: Cluster | Local | str,
        args: Sequence[StrPath] = (),
        name: str | None = None,
        storage_path: StrPath | None = None,
        nodes: int | None = None,
        tasks: int | None = None,
        cpus: int | None = None,
        gpus: int | None = None,
        memory: str | None = None,
        time_limit: Duration | None = None,
        queue: str | None = None,
        account: str | None = None,
        qos: str | None = None,
        directives: str | Sequence[str] = (),
        setup: str | Sequence[str] = (),
        inputs: Sequence[StrPath] = (),
        outputs: Sequence[StrPath] = (),
        max_failures: int = 3,
        max_preemption_failures: int = -1,
        max_continuations: int = 0,
        retry_on: Sequence[int] = (),
        after: After = (),
        tags: Sequence[str] | str = (),
    ) -> None:
        cluster = find_cluster(backend)
        is_file = isinstance(script, str | os.PathLike)
        words = texts("the command", script)
        source = read_script(words[0]) if is_file else None
        if source is None:
            check_command(words)
        else:
            _warn_of_ignored(cluster, words[0], source)
        name = None if name is None else filled("name", name)
        storage_path = None if storage_path is None else filled("storage_path", storage_path)
        exit_codes = retry_on if isinstance(retry_on, Sequence | set) else [retry_on]
        self._folder = folder_for(name, storage_path, Path(words[0]).stem)
        staged = find_inputs(inputs, self._folder.path)
        counts = {"nodes": nodes, "tasks": tasks, "cpus": cpus, "gpus": gpus}
        names = {"queue": queue, "account": account, "qos": qos}
        settings: dict[str, Any] = {
            **{k: whole(k, v, int(k != "gpus")) for k, v in counts.items() if v is not None},
            **{k: filled(k, v) for k, v in names.items() if v is not None},
            **({} if memory is None else {"memory_mb": parse_size_mb(str(memory))}),
            **({} if time_limit is None else {"time_limit_s": seconds(time_limit)}),
        }
        if nodes and tasks and tasks < nodes:
            raise UsageError(f"tasks counts those on all {nodes} nodes, so it can't be {tasks}")
        raw = lines_of("directives", cluster.directives) + lines_of("directives", directives)
        own = stated(cluster, source, raw)
        settings = defaults(cluster, own) | settings
        raw = with_inherited(cluster, settings, raw)
        parent = jobs_folder(cluster)  # Other machines may have runs of this name there too.
        self._spec = JobSpec(
            cluster=cluster_spec(cluster),
            name=name or stated(cluster, source, raw).name or Path(words[0]).stem,
            script=source,
            argv=(*words[is_file:], *texts("args", args)),
            settings=settings,
            directives=raw,
            setup=setup_lines(cluster.setup) + setup_lines(setup),
            folder=parent and f"{parent}/{self._folder.name}-{os.urandom(3).hex()}",
            cwd=None if staged or cluster.host else os.getcwd(),
            inputs=staged,
            outputs=check_outputs(outputs),
            retry=RetryPolicy(
                max_failures=whole("max_failures", max_failures, -1),
                max_preemptions=whole("max_preemption_failures", max_preemption_failures, -1),
                max_continuations=whole("max_continuations", max_continuations, -1),
                exit_codes=tuple(whole("an exit code in retry_on", c, 1, 255) for c in exit_codes),
            ),
            after=(awaited := references(after, self._folder)),
            tags=tag_list(tags),
            token=os.urandom(4).hex() if awaited else "",
            follow_up=_follow_up(cluster, asdict(own) | settings)
            if awaited and not cluster.host
            else None,
        )
        self._script()  # What the scheduler can't be told is refused now.

    def run(self) -> Result:
        """Submit the job, and return once its outputs are back. This blocks through PAUSED.

        If this process dies the job runs on, and the same call or `runward resume` adopts it.
        If the same job has FINISHED under this name, its result is returned at once.

        Raises:
            JobFailedError: If the run ends ERRORED, or is aborted from elsewhere.
            KeyboardInterrupt: After Ctrl-C, once the job has left the queue.
        """
        result = result_of(self._see_through())
        if result.error is not None:
            raise result.error
        return result

    def start(self) -> Run:
        """Like `run`, with the controller in the background, where it outlives this process."""
        from runward._controller.main import detach

        if self._finished_before():
            return Run(self._folder)
        self._check_same_job()
        try:
            detach(self._intent())
        except RunBusyError:
            self._check_same_job()
        return Run(self._folder)

    def _see_through(self) -> Snapshot:
        from runward._controller.main import run_controller

        while not (finished := self._finished_before()):
            self._check_same_job()
            try:
                ending = run_controller(self._intent())
            except RunBusyError:  # Another controller has it, for now.
                self._check_same_job()
                Run(self._folder).wait()
                if (snapshot := Snapshot.read(self._folder)).run.is_terminal:
                    return snapshot
            else:
                if ending.interrupted:
                    raise KeyboardInterrupt
                return ending.snapshot
        return finished

    def _intent(self) -> Intent:
        return Intent(str(self._folder.root), replace(self._spec, contents=contents_of(self._spec)))

    def _finished_before(self) -> Snapshot | None:
        """The run of this name, if it has done just this work. Other work is refused."""
        if not is_run(self._folder.path):
            return None
        snapshot, name = Snapshot.read(self._folder), self._folder.name
        if not (
            isinstance(old := snapshot.run.spec, JobSpec) and snapshot.run.state is State.FINISHED
        ):
            return None
        theirs, ours = (_work_of(each) | _extent_of(each) for each in (old, self._spec))
        now = contents_of(self._spec)
        changed = [f"its {part}" for part in ours if ours[part] != theirs[part]]
        if changed := changed or [path for path in now if old.contents.get(path) != now[path]]:
            raise UsageError(
                f"the job {name} has already ended FINISHED, and differs from this one in "
                f"{', '.join(changed)}. A new job needs a new name"
            )
        if redone := redone_since(self._folder, snapshot.run):
            raise UsageError(
                f"the job {name} has already ended FINISHED, but {redone} has worked again since, "
                "so its result is out of date. A new job needs a new name"
            )
        say(f"{name} has FINISHED before, and is not run again")
        return snapshot

    def _check_same_job(self) -> None:
        """Adopting other work would give its result as this one's."""
        if not is_run(self._folder.path) or (run := Snapshot.read(self._folder).run).is_terminal:
            return
        name, handle = self._folder.name, self._folder.handle
        if not isinstance(run.spec, JobSpec):
            raise UsageError(f"{name} exists and is no batch job: choose another name")
        theirs, ours = _work_of(run.spec), _work_of(self._spec)
        if changed := [part for part in ours if ours[part] != theirs[part]]:
            raise UsageError(
                f"the job {name} has not ended, and differs from this one in its "
                f"{', '.join(changed)}. Choose another name for this one. To follow that one: "
                f"runward resume {handle}"
            )

    def _script(self) -> str:
        scheduler = scheduler_for(self._spec.cluster)
        return wrapper.write(scheduler, self._spec, Submission(attempt=1, token="TOKEN"))


def _work_of(spec: JobSpec) -> dict[str, object]:
    """What decides a job's result. Its resources don't."""
    return {
        "script": spec.script,
        "arguments": spec.argv,
        "set-up lines": spec.setup,
        "inputs": spec.inputs,
        "outputs": spec.outputs,
        "working directory": spec.cwd,
    }


def _extent_of(spec: JobSpec) -> dict[str, object]:
    """A live job is adopted whatever these are, but a stored result may depend on them."""
    return {
        "directives": spec.directives,
        "number of nodes or tasks": [spec.settings.get(key) for key in ("nodes", "tasks")],
        "host": spec.cluster.host,
    }


def _follow_up(cluster: Cluster, settings: dict[str, Any]) -> BackendSpec:
    """The small job goes where this one does, and is paid for alike."""
    from runward.train._backends import backend_spec

    own = {key: settings[key] for key in ("queue", "account", "qos") if settings.get(key)}
    return backend_spec(dataclasses.replace(cluster, **own))


def _warn_of_ignored(cluster: Cluster, path: str, script: bytes) -> None:
    """With `direct`, ignoring a scheduler's directives is what was meant."""
    if cluster.scheduler == "direct":
        return
    by_reason: dict[str, list[str]] = {}
    for line, reason in ignored_directives(scheduler_for(cluster_spec(cluster)), script):
        by_reason.setdefault(reason, []).append(line)
    for reason, (first, *others) in by_reason.items():
        lines = f"{first!r:.80}" + (f" and {len(others)} more" if others else "")
        warnings.warn(f"{cluster.scheduler} ignores {lines} in {path}: {reason}", stacklevel=4)


def jobs_folder(cluster: Cluster) -> str | None:
    """Where jobs' folders go, unless that is in their runs. On a host, commands start at home."""
    if cluster.host:
        return os.path.join(".", re.sub(r"^~(/|$)", "", cluster.workdir or "runward_jobs"))
    return cluster.workdir and os.path.abspath(os.path.expanduser(cluster.workdir))
