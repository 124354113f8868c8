"""A handle on a run, which reads its folder afresh each time that it is asked."""

import math
from typing import TYPE_CHECKING, Any

from runward._model.errors import RunwardError
from runward._store.folder import Folder, StrPath, storage
from runward.runs import _steering
from runward.runs._reading import locate, read, read_afresh, say, watch

if TYPE_CHECKING:
    from runward.runs._grid import ResultGrid
    from runward.runs._result import Result
    from runward.runs._values import Values


def get(name_or_path: StrPath, *, storage_path: StrPath | None = None) -> "Run":
    """The run of that name or at that path. A trial is named `SWEEP/trial_00003`.

    `CLUSTER:NAME` is a run on the host of a cluster in `runward.toml`.
    """
    return Run(locate(name_or_path, storage_path))


def find(
    *, status: str | None = None, kind: str | None = None, storage_path: StrPath | None = None
) -> list["Run"]:
    """The runs in storage, oldest first. Those whose journal can't be read are left out."""
    from runward._present.catalog import Catalog

    catalog = Catalog(storage(storage_path))
    return [
        Run(catalog.folder(run.name))
        for run in catalog.listings()
        if run.is_readable and status in (None, run.status) and kind in (None, run.kind)
    ]


class Run:
    """Get one from `runs.get`, `runs.find` or a trainer's `start()`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return f"Run({self.path!r})"

    @property
    def name(self) -> str:
        return self._folder.name

    @property
    def path(self) -> str:
        return str(self._folder.path)

    @property
    def status(self) -> str:
        """Such as "RUNNING", "PAUSED", "UNATTENDED" or "FINISHED"."""
        return read_afresh(self._folder).status

    def export(self) -> dict[str, Any]:
        """What `runward status --json` prints."""
        from runward._present.export.document import export

        return export(read_afresh(self._folder))

    def wait(self, timeout_s: float | None = None) -> str:
        """Wait until the run ends or needs a person, and return its status then.

        Raises:
            TimeoutError: If that takes longer than `timeout_s`.
        """
        for snapshot in watch(self._folder, math.inf if timeout_s is None else timeout_s):
            if not snapshot.goes_on:
                return snapshot.status
        raise TimeoutError(f"{self.name} has not ended within {timeout_s} s")

    def values(self) -> "Values":
        """A map's values, without waiting: those of the tasks that have ended can be read."""
        from runward.runs._values import Values

        return Values(self._folder)

    def result(self) -> "Result | ResultGrid | Values":
        """Wait for the end and give the result, whose `error` says if the run failed.

        A map's result is its values, whose `errors` do.
        """
        from runward.runs._grid import ResultGrid
        from runward.runs._result import result_of

        status, snapshot = self.wait(), read(self._folder)
        if not snapshot.run.is_terminal:
            raise RunwardError(f"{self.name} is {status} and has no controller: resume() it first")
        if snapshot.kind == "map":
            return self.values()
        return ResultGrid(snapshot) if snapshot.kind == "sweep" else result_of(snapshot)

    def fetch(
        self,
        to: StrPath | None = None,
        *,
        best: bool = False,
        checkpoint: str | None = None,
        path: str | None = None,
    ) -> str:
        """Copy the latest checkpoint here, whole or not at all, and return where it is.

        Args:
            to: By default, a new name in the working directory.
            best: Copy the best checkpoint, or that of a sweep's best trial.
            checkpoint: Copy the checkpoint of this name.
            path: Copy a file or a folder that the run has written in its working directory.
        """
        from runward.runs._fetching import fetch

        snapshot = read_afresh(self._folder)
        return str(fetch(snapshot, to, is_best=best, checkpoint=checkpoint, path=path))

    def abort(self) -> None:
        """Stop the run, and return once it has ended. It can be resumed later.

        This holds even if the controller is suspended, dies or is replaced meanwhile.

        Raises:
            RunwardError: If the run ends in another way first, or can't be ended yet, as when a
                batch job's scheduler is out of reach.
        """
        _steering.abort(self._folder)

    def delete(self) -> None:
        """Delete a run that has ended, wherever its files are. Those that runward didn't make stay.

        Raises:
            RunwardError: If the run may go on, or its host is out of reach. Nothing is deleted.
        """
        from runward._present.cleaning import warning_of
        from runward.runs._cleaning import plan_for

        if plan := plan_for(self._folder, None):
            if warning := warning_of(plan.name, plan.extent):
                say(warning)
            plan.perform()

    def pause(self) -> None:
        """Let no new attempt or trial start until `resume`. Workers that run are left running."""
        _steering.pause(self._folder)

    def resize(self, num_workers: int) -> None:
        """Ask an elastic run for this many workers, and no more, until it is asked again.

        It returns at once. The group changes at its next save, and grows as nodes can be had.
        """
        _steering.resize(self._folder, num_workers)

    def resume(self, *, detach: bool = False, failed: bool = False) -> None:
        """Tell the run's controller to go on or, if it has none, become it.

        Becoming it blocks until the run ends, unless `detach` puts the controller in the
        background. A FINISHED run is left as it is, but for a sweep's aborted trials and, with
        `failed`, its errored ones.
        """
        _steering.resume(self._folder, detach=detach, failed=failed)
