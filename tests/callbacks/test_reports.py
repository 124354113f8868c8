"""Joining reports from files, in states that a real run passes through too quickly to catch."""

import copy
import tracemalloc

import msgspec
import pytest
from msgspec.structs import replace

from runward._controller.callbacks.reports import Reports, place_of
from runward._core.history import Attempt, History
from runward._model.checkpoints import Manifest
from runward._model.records import CheckpointCommitted
from runward._model.reports import Row
from runward._store import files
from runward._store.folder import Folder
from tests.core.kit import training

RUNNING = History(spec=training(2), created_at=0.0, attempts=[Attempt(1, 0.0)])


def row(attempt, report, **metrics):
    return Row(attempt, report, 0.0, 0.0, metrics)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def write(folder, rank, *rows):
    files.append(folder.metrics(rank), msgspec.json.Encoder().encode_lines(rows))


def told(reports):
    return [place_of(rows[0]) for rows in reports.through((9, 9))]


def test_a_report_waits_for_every_rank_and_for_the_end_of_its_line(folder):
    reports, line = Reports(folder, RUNNING, 2, (1, 0)), msgspec.json.encode(row(1, 1))
    write(folder, 0, row(1, 1), row(1, 2), row(2, 1))
    files.append(folder.metrics(1), line[:9])
    assert told(reports) == []
    files.append(folder.metrics(1), line[9:] + b"\n")
    assert told(reports) == [(1, 1)]
    write(folder, 1, row(2, 1))
    assert told(reports) == [(2, 1)]


def test_a_report_whose_checkpoint_is_on_its_way_is_held_back(folder):
    reports, saving = Reports(folder, RUNNING, 2, (1, 0)), replace(row(1, 2), has_checkpoint=True)
    write(folder, 0, row(1, 1), row(1, 2), row(1, 3), row(2, 1))
    write(folder, 1, row(1, 1), saving, row(1, 3), row(2, 1))
    assert reports.clear_to(RUNNING) == (1, 1)
    committed = copy.deepcopy(RUNNING)
    committed.apply(CheckpointCommitted(Manifest(0, "a", "a", row(1, 2))), 1.0)
    assert reports.clear_to(committed) == (1, 3)


def test_a_backlog_stays_on_disk(folder):
    write(folder, 0, *(row(1, n, text="x" * 2000) for n in range(1, 5001)))
    reports = Reports(folder, RUNNING, 1, (1, 0))
    tracemalloc.start()
    reports.clear_to(RUNNING)
    count = sum(1 for _ in reports.through((2, 0)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 5000
    assert peak < folder.metrics(0).stat().st_size / 10
