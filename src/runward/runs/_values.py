"""A map's values, which are read from its folder as they are asked for."""

import os
import pickle
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from runward._model.errors import RunwardError, UsageError
from runward._model.spec import MapSpec
from runward._model.tasks import TaskResult
from runward._present import failures
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward._store.tasks.results import Results
from runward._values.placeholders import with_item
from runward.runs._elsewhere import file_of
from runward.runs._reading import watch
from runward.runs._result import WorkerFailure, plain


class TaskError(RunwardError):
    """A task has no value.

    Attributes:
        position: That of its item.
        failure: How it failed, or None if it has not run.
    """

    def __init__(self, message: str, position: int, failure: WorkerFailure | None = None) -> None:
        super().__init__(message)
        self.position, self.failure = position, failure

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskError, (str(self), self.position, self.failure)


def results_of(snapshot: Snapshot) -> Results:
    """A mirror must be whole."""
    if not isinstance(spec := snapshot.run.spec, MapSpec):
        raise UsageError(f"{snapshot.folder.name} is no map")
    file_of(snapshot.folder, f"code/{spec.tasks.items}")
    results = Results(snapshot.folder, snapshot.run)
    results.update()
    return results


class Values(Sequence[Any]):
    """A map's values, in the order of its items. Reading that of a failed task raises `TaskError`.

    A command's value is a `subprocess.CompletedProcess`.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._owned = folder, set[Path]()
        try:
            self._snapshot = next(watch(folder, 0, is_whole=True))
            self._results, spec = results_of(self._snapshot), self._snapshot.run.spec
            assert isinstance(spec, MapSpec)
            self._argv, self._items_file = spec.command, folder.code / spec.tasks.items
            if self._items_file.stat().st_uid == os.geteuid():  # A later start deletes the file.
                self._owned.add(self._items_file)
        except OSError as error:
            raise RunwardError(f"can't read the values of {folder.name}: {error}") from None

    def __repr__(self) -> str:
        ended, failed = len({*self._results.order}), len(self._results.failed)
        return f"<Values of {self._folder.name}: {ended - failed:,} of {len(self):,} done>"

    def __len__(self) -> int:
        return len(self._results.items)

    @overload
    def __getitem__(self, position: int) -> Any: ...
    @overload
    def __getitem__(self, position: slice) -> list[Any]: ...
    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self[at] for at in range(len(self))[position]]
        position = range(len(self))[position]
        if not self._results.has(position) or position in self._results.failed:
            self._update()
        if not self._results.has(position):
            raise TaskError(f"the task of item {position} has not ended", position)
        if not self._results.is_loaded(position):
            self._check_same_run()
        if (result := self._results[position]).fault:
            raise self._error(position, result)
        if argv := self._argv:
            out, err = (x.decode(errors="surrogateescape") for x in (result.output, result.errors))
            return subprocess.CompletedProcess(with_item(argv, self.item(position)), 0, out, err)
        self._check_owner(self._results.path_of(position))
        return pickle.loads(result.value)

    def __iter__(self) -> Iterator[Any]:
        """A value may raise `IndexError` as it is unpickled, which must not pass for the end."""
        return map(self.__getitem__, range(len(self)))

    @property
    def errors(self) -> dict[int, TaskError]:
        """Those of the tasks that have failed, by their positions."""
        self._update()
        return {at: self._error(at, self._results[at]) for at in sorted(self._results.failed)}

    def item(self, position: int) -> Any:
        self._check_owner(self._items_file)
        return self._results.items[range(len(self))[position]]

    def as_completed(self) -> Iterator[tuple[Any, Any]]:
        """Each item with its value, as it comes, until the map ends. Failed tasks are left out."""
        results, told, given = self._results, 0, bytearray(len(self))
        for snapshot in watch(self._folder, is_whole=True):
            self._check_same_run()
            results.update()
            new, told = results.order[told:], len(results.order)
            for at in new:
                if not (given[at] or at in results.failed):
                    given[at] = True
                    yield self.item(at), self[at]
            if not snapshot.goes_on:
                return

    def _update(self) -> None:
        if self._folder.mirror:
            next(watch(self._folder, 0, is_whole=True))
        self._check_same_run()
        self._results.update()

    def _check_same_run(self) -> None:
        before, self._snapshot = self._snapshot, self._snapshot.refreshed()
        if self._snapshot.run.created_at != before.run.created_at:
            self._snapshot = before
            raise RunwardError(f"{self._folder.name} was started anew: get its values again")

    def _error(self, position: int, result: TaskResult) -> TaskError:
        assert result.fault is not None
        told = failures.told([result.fault], f"the task {result.item!r}")
        return TaskError(told, position, plain(result.fault))

    def _check_owner(self, file: Path) -> None:
        if file not in self._owned and file.stat().st_uid != os.geteuid():
            raise RunwardError(f"{file} has another user's pickles, which could run any code")
        self._owned.add(file)
