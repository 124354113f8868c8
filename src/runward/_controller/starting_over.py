"""Telling which runs start over under a new controller, and closing their own tracker runs."""

from collections.abc import Iterable, Iterator
from functools import cache

from msgspec.structs import replace

from runward._core.experiment import is_edited
from runward._core.history import History
from runward._core.tree import RunTree
from runward._model.records import Opened
from runward._model.spec import RootSpec, TrainSpec, TrialSpec
from runward._model.states import State
from runward._store import files
from runward._store.code.source import has_edited_module, mirror_of
from runward._store.folder import Folder


def with_starts_over(
    openings: Iterable[tuple[str, Opened]], folder: Folder, spec: RootSpec, tree: RunTree
) -> Iterator[tuple[str, Opened]]:
    """A run with no checkpoint starts over if its settings or its code are others."""

    @cache
    def has_other_code() -> bool:
        return _has_other_code(folder, tree.root.spec.training, spec.training)

    for name, opened in openings:
        run = tree.get(name)
        if run and (opened.from_scratch or (_begins_again(run, opened, tree) and has_other_code())):
            _close_own_runs(folder.of(name), run)
            yield name, replace(opened, starts_over=True)
        else:
            yield name, opened


def _begins_again(run: History, opened: Opened, tree: RunTree) -> bool:
    goes_on = run.checkpoints or run.state is State.PAUSED or opened.outcome
    has_trained = isinstance(run.spec, TrainSpec | TrialSpec) and bool(run.attempts)
    return has_trained and not (goes_on or tree.live_allocations)


def _has_other_code(folder: Folder, old: TrainSpec | None, new: TrainSpec | None) -> bool:
    if not (old and new and old.experiment):
        return False
    if is_edited(old.experiment, new.experiment):
        return True
    before, after = (mirror_of(each.origin, folder) for each in (old, new))
    return bool(before and after and before != after and has_edited_module(before, after))


def _close_own_runs(folder: Folder, run: History) -> None:
    """With no scope none is continued, and with a verdict none gets a later attempt's status."""
    if not files.names_in(folder.trackers):
        return
    from runward._core.trackers import corrections  # Other runs are spared the imports.
    from runward._store import trackers

    status = run.state if run.is_terminal else State.ABORTED
    for path in trackers.own_runs_files(folder):
        runs = trackers.read_own_runs(path)
        due = {own.run.id: right for own, right in corrections([*runs.values()], status)}
        for key, own in runs.items():
            verdict = due.get(key, own.run.status)
            trackers.append(path, replace(own, scope="", label="", verdict=verdict))
