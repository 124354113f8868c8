"""What Prometheus scrapes. See docs/reference/dashboard.md.

The number of series has a bound that depends on nothing in storage. A sweep or a map counts as
one run, with its trials or workers summed, and only so many runs have series of their own.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from runward._core.history import History
from runward._core.ledger import Part
from runward._model.checkpoints import CheckpointStatus
from runward._model.errors import RunwardError
from runward._model.faults import Kind
from runward._model.states import STATUSES, TERMINAL, UNATTENDED, State
from runward._present.catalog import Catalog, Listing
from runward._present.ledger import ledger_of
from runward._present.views.base import count_validations
from runward._present.views.map import MapView
from runward._store.snapshot import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_OPEN_RUNS = 500
MAX_ENDED_RUNS = 50

_STATES = (*State, UNATTENDED)
_TIMED = tuple(state for state in State if state not in TERMINAL)
_VALIDATION = tuple(s for s in CheckpointStatus if s is not CheckpointStatus.COMMITTED)


def exposition(catalog: Catalog) -> bytes:
    """The body of `/metrics`, which has the type `CONTENT_TYPE`."""
    listings = catalog.listings()
    scrape = _Scrape(listings)
    for listing in _chosen(listings):
        with suppress(RunwardError, OSError):  # It was damaged or deleted since it was listed.
            scrape.add(catalog.snapshot(listing.name))
    return generate_latest(scrape)


def _chosen(listings: Iterable[Listing]) -> list[Listing]:
    """Those with a controller come first, and then those that changed last."""
    ranked = sorted(listings, key=lambda run: (run.attended, run.updated_at), reverse=True)
    ended = [run for run in ranked if run.exit_code]
    still_open = [run for run in ranked if run.is_readable and not run.exit_code]
    return still_open[:MAX_OPEN_RUNS] + ended[:MAX_ENDED_RUNS]


class _Scrape(Collector):
    """Every label value gets a series, if only of 0: `increase()` misses a series' first sample."""

    def __init__(self, listings: Iterable[Listing]) -> None:
        self.runs = GaugeMetricFamily(
            "runward_runs", "All the runs in storage.", labels=["kind", "status"]
        )
        self.state = GaugeMetricFamily(
            "runward_controller_state", "1 for the current state, else 0.", labels=["run", "state"]
        )
        # No counter: when a controller is killed, the time since its last record is taken back.
        self.state_seconds = GaugeMetricFamily(
            "runward_controller_state_seconds",
            "Time spent in each state, under a controller.",
            labels=["run", "state"],
        )
        self.attempts = CounterMetricFamily("runward_attempts", "Attempts started.", labels=["run"])
        self.workers = GaugeMetricFamily("runward_workers", "Workers that run now.", labels=["run"])
        self.failures = CounterMetricFamily(
            "runward_failures", "Attempts that failed, by their cause.", labels=["run", "kind"]
        )
        self.validations = GaugeMetricFamily(
            "runward_validations", "Validations, pending and settled.", labels=["run", "status"]
        )
        self.validation_seconds = SummaryMetricFamily(
            "runward_validation_duration_seconds",
            "How long settled validations ran.",
            labels=["run"],
        )
        self.blocked_seconds = CounterMetricFamily(
            "runward_report_blocked_seconds", "Time that rank 0 spent in report().", labels=["run"]
        )
        # No counters either: work counts as training until a restart goes back over it.
        self.ledger_seconds = GaugeMetricFamily(
            "runward_ledger_seconds", "Where the time went.", labels=["run", "part"]
        )
        self.ledger_gpu_seconds = GaugeMetricFamily(
            "runward_ledger_gpu_seconds", "Where the GPUs' time went.", labels=["run", "part"]
        )
        self.goodput = GaugeMetricFamily(
            "runward_goodput_ratio", "The share of the held time that was training.", labels=["run"]
        )
        self.trials = GaugeMetricFamily(
            "runward_trials", "The trials that a sweep has created.", labels=["run", "status"]
        )
        self.tasks = GaugeMetricFamily("runward_tasks", "A map's tasks.", labels=["run", "status"])
        for labels, count in Counter((run.kind, run.status) for run in listings).items():
            self.runs.add_metric(labels, count)

    def collect(self) -> Iterator[Metric]:
        yield from vars(self).values()

    def add(self, snapshot: Snapshot) -> None:
        name = snapshot.folder.name.encode(errors="backslashreplace").decode()
        runs = _summed(snapshot)
        attempts = [attempt for run in runs for attempt in run.attempts]
        failures = Counter(attempt.failure.cause.kind for attempt in attempts if attempt.failure)
        state = UNATTENDED if snapshot.status == UNATTENDED else snapshot.run.state
        _spread(self.state, name, _STATES, {state: 1})
        _spread(self.state_seconds, name, _TIMED, _state_seconds(snapshot))
        self.attempts.add_metric([name], len(attempts))
        _spread(self.failures, name, Kind, failures)
        if snapshot.kind != "job":
            live = (run.open_attempt for run in runs if snapshot.goes_on)
            self.workers.add_metric([name], sum(len(each.workers) for each in live if each))
        if snapshot.kind == "map":
            tasks = MapView(snapshot).numbers()
            _spread(self.tasks, name, tasks, tasks)
        elif snapshot.kind != "job":
            self._add_validations(name, runs)
            self.blocked_seconds.add_metric([name], _blocked_seconds(snapshot))
        if ledger := ledger_of(snapshot):
            _spread(self.ledger_seconds, name, Part, ledger.seconds)
            _spread(self.ledger_gpu_seconds, name, Part, ledger.gpu_seconds)
            self.goodput.add_metric([name], math.nan if ledger.goodput is None else ledger.goodput)
        if snapshot.kind == "sweep":
            statuses = Counter(snapshot.of(trial).status for trial in snapshot.trials)
            _spread(self.trials, name, STATUSES, statuses)

    def _add_validations(self, name: str, runs: Sequence[History]) -> None:
        _spread(self.validations, name, _VALIDATION, count_validations(runs))
        settled = (done for run in runs for done in run.validations)
        durations = [done.duration_s for done in settled if done.duration_s is not None]
        self.validation_seconds.add_metric([name], len(durations), sum(durations))


def _summed(snapshot: Snapshot) -> list[History]:
    """The runs whose attempts count as this one's."""
    if snapshot.kind == "map":
        return list(snapshot.tree.workers.values())
    return list(snapshot.trials.values()) if snapshot.kind == "sweep" else [snapshot.run]


def _spread(
    family: GaugeMetricFamily | CounterMetricFamily,
    name: str,
    labels: Iterable[str],
    values: Mapping[Any, float],
) -> None:
    for label in labels:
        family.add_metric([name, label], values.get(label, 0))


def _state_seconds(snapshot: Snapshot) -> dict[State, float]:
    """The journal accounts for the time up to the run's last record. This adds the rest."""
    run = snapshot.run
    last_sign = max(history.updated_at for history in snapshot.tree.values())
    rest_s = max(0.0, (time.time() if snapshot.attended else last_sign) - run.updated_at)
    return run.state_s | {run.state: run.state_s.get(run.state, 0.0) + rest_s}


def _blocked_seconds(snapshot: Snapshot) -> float:
    """The journal has the attempts that ended, and the metrics files those that go on."""
    total = 0.0
    for name, run in snapshot.tree.items():
        total += sum(attempt.blocked_s for attempt in run.attempts)
        attempt = run.open_attempt
        if attempt and (row := snapshot.of(name).last) and row.attempt == attempt.number:
            total += row.blocked_s
    return total
