"""The map."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runward._core.experiment import Part
from runward._model.errors import RunwardError, UsageError
from runward._model.exit_codes import ExitCode
from runward._model.retry import RetryPolicy
from runward._model.spec import MapSpec, Resources, Script, Tasks
from runward._model.states import State
from runward._present.reasons import exit_code_of
from runward._present.views.map import told
from runward._store.code.contents import files_in
from runward._store.code.frozen.kinds import CONFIG_SUFFIXES
from runward._store.code.pickles import Code
from runward._store.folder import Folder, StrPath, is_url
from runward._store.intent import Intent
from runward._store.tasks.items import NewItems
from runward._values import placeholders
from runward._values.arguments import amount, optional, texts, whole
from runward._values.configs import texts_in
from runward._values.units import parse_size_mb
from runward._values.unsupported import unsupported
from runward.backends import Cluster, Local, Ray
from runward.backends._cluster import Duration, seconds
from runward.runs import Run
from runward.runs._chains import After
from runward.runs._values import Values
from runward.train._backends import run_folder
from runward.train._run_config import RunConfig
from runward.train._scripts import script_of
from runward.train._specs import Training, build, intent_of

_FOR_WORKERS = RetryPolicy(max_failures=-1, out_of_memory=True)


class MapFailedError(RunwardError):
    """A map has ended ERRORED or ABORTED.

    Attributes:
        exit_code: Why.
        values: Those of the tasks that succeeded can be read, and its `errors` has the others'.
    """

    def __init__(self, message: str, exit_code: ExitCode, values: Values) -> None:
        super().__init__(message)
        self.exit_code, self.values = exit_code, values


@unsupported(
    time_limit="a task's is called 'timeout', and a batch job's is the Cluster's time_limit",
    max_jobs="give it to the Cluster",
    chunksize="batches size themselves",
    run_config="give name, storage_path and backend to the Map itself",
)
class Map:
    """A function or a command, run once for each item by long-lived workers.

    Args:
        fn: A function of one item, or a command as a list of words with `{}` for the item, and
            `{{}}` for the text `{}`.
        items: Anything that pickles. Under the name of an earlier map, only those that are new or
            that failed are done.
        name: The run's name.
        backend: As in `RunConfig`.
        storage_path: The folder of runs: by default `RUNWARD_STORAGE`, or `~/runward_results`.
        cpus: For each task.
        gpus: For each task. A fraction shares a GPU.
        memory: For each task, such as "4G". Only a cluster sets it aside.
        timeout: A task that takes longer, in seconds or as in "10m", is stopped and has failed.
        max_workers: By default, as many as the machine or the cluster's `max_jobs` hold.
        after: Runs that must have finished first.
        tags: As in `RunConfig`.
        allow_changes: As in `RunConfig`. Values that are there are kept.
        fresh: Move the earlier run of this name aside, and start anew.
    """

    def __init__(
        self,
        fn: Callable[[Any], Any] | Sequence[StrPath],
        items: Iterable[Any],
        *,
        name: str | None = None,
        backend: Local | Cluster | Ray | str | None = None,
        storage_path: StrPath | None = None,
        cpus: float = 1,
        gpus: float = 0,
        memory: str | None = None,
        timeout: Duration | None = None,
        max_workers: int | None = None,
        after: After = (),
        tags: Sequence[str] | str = (),
        allow_changes: Sequence[str] | bool = False,
        fresh: bool = False,
    ) -> None:
        if is_url(storage_path):
            raise UsageError(
                "a map's values are kept in its folder, so storage_path can't be a URL"
            )
        self._config = RunConfig(
            name,
            storage_path,
            backend=backend,
            allow_changes=allow_changes,
            fresh=fresh,
            after=after,
            tags=tags,
        )
        self._task = _checked(fn)
        memory_mb = None if memory is None else parse_size_mb(str(memory))
        if amount("gpus", gpus, allow_zero=True) > 1:
            whole("gpus, if above 1,", gpus, 1)
        self._need = Resources(1, amount("cpus", cpus), float(gpus), memory_mb)
        self._timeout_s = _timeout_s(timeout)
        self._max_workers = optional(whole, "max_workers", max_workers, 1)
        self._files: set[str] = set()
        self._items = NewItems(self._listed(items))
        self._starter: Any = "Map"
        self._unfinished: Folder | None = None

    def run(self) -> Values:
        """Do the tasks that have no value yet, and return the values in the order of the items.

        Raises:
            MapFailedError: If any task has failed, or the map is aborted from elsewhere.
            KeyboardInterrupt: After Ctrl-C, once everything has been stopped.
        """
        from runward._controller.main import run_controller

        ending = run_controller(*self._prepare())
        if ending.interrupted:
            raise KeyboardInterrupt
        snapshot = ending.snapshot
        values, code = Values(snapshot.folder), exit_code_of(snapshot.run.final_outcome)
        if snapshot.run.state is State.FINISHED:
            self._unfinished = None
            return values
        if code is None:
            raise RunwardError(f"{snapshot.folder.name} is {snapshot.status}, and has not ended")
        groups = snapshot.run.tasks.groups if snapshot.run.tasks else ()
        lines = [f"{snapshot.folder.name} {snapshot.status}: {code.message}", *map(told, groups)]
        raise MapFailedError("\n  ".join(lines), code, values)

    def start(self) -> Run:
        """Like `run`, with the controller in the background, where it outlives this process."""
        from runward._controller.main import detach

        intent, code = self._prepare()
        detach(intent, code)
        self._unfinished = None
        return Run(intent.folder)

    def _listed(self, items: Iterable[Any]) -> Iterator[Any]:
        """A file that an item names is that task's data, though it may look like a config."""
        if isinstance(items, str | bytes | os.PathLike) or not isinstance(items, Iterable):
            raise UsageError(f"items must be a list or another iterable of them, not {items!r:.80}")
        is_command = isinstance(self._task, Script)
        for item in items:
            if is_command and "\0" in (text := placeholders.spelled("an item", item)):
                raise UsageError(f"an item has a NUL, so can't be part of a command: {text!r:.80}")
            if not isinstance(item, int | float):
                named = (x for x in texts_in([item]) if x.endswith((".json", *CONFIG_SUFFIXES)))
                self._files.update(map(os.path.abspath, named))
            yield item

    def _prepare(self) -> tuple[Intent, list[Code]]:
        config, task, items = self._config, self._task, self._items.renamed()
        stem = (
            Path(task.argv[0]).stem
            if isinstance(task, Script)
            else getattr(task, "__name__", "map")
        )
        folder = self._unfinished = self._unfinished or run_folder(
            config.name, config.storage_path, stem.strip("<>"), config.backend
        )
        training = Training(task, None, self._need, retry=_FOR_WORKERS, is_mapped=True)
        worker, code = build(training, config, folder)
        tasks = Tasks(items.name, items.count, items.digest, self._timeout_s)
        own = {name for name in files_in(worker.experiment) if os.path.abspath(name) in self._files}
        keys = set(map(Part.CONTENT.key, own))
        experiment = {key: text for key, text in worker.experiment.items() if key not in keys}
        worker = replace(worker, tasks=tasks, started_by=self._starter, experiment=experiment)
        return intent_of(folder, MapSpec(worker, self._max_workers), config), [*code, items]


def _checked(fn: Any) -> Callable[[Any], Any] | Script:
    if isinstance(fn, str | os.PathLike) or not (callable(fn) or (isinstance(fn, Sequence) and fn)):
        raise UsageError(f'give Map a function, or a list such as ["gzip", "{{}}"], not {fn!r:.80}')
    if not callable(fn):
        argv = texts("each word of the command", fn)
        if placeholders.has_item(argv[0]):
            raise UsageError(
                'the command must name a program: for items that are commands, "sh -c {}"'
            )
        if found := placeholders.foreign_in(argv):
            raise UsageError(
                f"{found} stands for nothing here: only {{}} does. A shell can take the item "
                "apart, as in: sh -c 'echo \"${0%.*}\"' {}. "
                f"For the text itself, write {{{found}}}"
            )
        script = script_of(argv)
        return Script(argv, "program") if placeholders.has_item(script.argv[0]) else script
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise UsageError("the function can't be async or a generator: calling it would run nothing")
    try:
        inspect.signature(fn).bind("item")
    except TypeError as error:
        raise UsageError(f"the function is called with one item, but: {error}") from None
    except ValueError:
        pass  # Native code has no signature.
    function: Callable[[Any], Any] = fn
    return function


def _timeout_s(timeout: Duration | None) -> float | None:
    if isinstance(timeout, int | float):
        return amount("timeout", timeout)
    return None if timeout is None else float(seconds(timeout))
