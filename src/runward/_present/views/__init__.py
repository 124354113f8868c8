"""A view for each kind of run: what the console, `runward status` and the export say about it."""

from runward._present.views.base import View
from runward._present.views.job import JobView
from runward._present.views.map import MapView, WorkerView
from runward._present.views.sweep import SweepView
from runward._present.views.training import TrainingView, TrialView
from runward._store.snapshot import Snapshot

VIEWS: dict[str, type[View]] = {
    "train": TrainingView,
    "trial": TrialView,
    "sweep": SweepView,
    "map": MapView,
    "worker": WorkerView,
    "job": JobView,
}


def view_of(snapshot: Snapshot) -> View:
    return VIEWS[snapshot.kind](snapshot)
