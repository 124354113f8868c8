import math
import random

import msgspec
import pytest

from runward._dashboard import curves
from runward._dashboard.curves import CurveReader
from runward._dashboard.sketch import MAX_METRICS
from runward._model.reports import Row
from runward._values.metrics import freeze


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rank-0.jsonl"


def lines(reports, metrics, attempt=1):
    rows = [Row(attempt, report, 0.0, 0.0, freeze(metrics(report))) for report in reports]
    return msgspec.json.Encoder().encode_lines(rows)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def noisy(report):
    return {"loss": {7_777: 50.0, 12_001: -50.0}.get(report, random.Random(report).random())}


def test_spikes_and_both_ends_survive_thinning(path):
    append(path, lines(range(1, 20_001), noisy))
    kept = CurveReader(path, 64).curves().by_metric["loss"].kept
    assert 64 <= len(kept) <= 2 * 65 + 2
    assert {(7_777, 50.0), (12_001, -50.0)} <= set(kept)
    assert (kept[0][0], kept[-1][0]) == (1, 20_000)
    assert all(value == noisy(report)["loss"] for report, value in kept)


def test_following_a_file_cut_anywhere_gives_what_reading_it_whole_does(path):
    data, reader = lines(range(1, 3001), noisy), CurveReader(path, 16)
    for start in range(0, len(data), 7919):
        append(path, data[start : start + 7919])
        followed = reader.curves()
    assert followed == CurveReader(path, 16).curves()


def test_zooming_brings_back_every_report(path):
    append(path, lines(range(1, 10_001), noisy))
    reader = CurveReader(path, 64)
    kept = reader.curves((7_750, 7_799)).by_metric["loss"].kept
    assert kept == [(report, noisy(report)["loss"]) for report in range(7_750, 7_800)]
    assert reader.curves((20_000, 30_000)).by_metric == {"loss": ([], [], [])}


def test_reports_that_a_restart_went_back_over_are_set_apart(path):
    append(path, lines(range(1, 5), lambda _: {"a": 1}))
    append(path, lines(range(3, 6), lambda _: {"a": 2}, attempt=2))
    found = CurveReader(path, 64).curves()
    assert found.starts == {1: 1, 2: 3}
    assert found.by_metric["a"].kept == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert found.by_metric["a"].lost == [[(2, 1), (3, 1), (4, 1)]]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"a": 2, "new": 5}, {"a": [(1, 1), (2, 2)], "new": [(2, 5)]}),
        ({}, {"a": [(1, 1)]}),
        ({"a": None}, {"a": [(1, 1)]}),
        ({"a": "text"}, {"a": [(1, 1)]}),
        ({"a": [2.5], "b": [1, 2]}, {"a": [(1, 1), (2, 2.5)]}),
        ({"a": {"b": {"c": 3}}}, {"a": [(1, 1)], "a/b/c": [(2, 3)]}),
        ({"a": 2, "phase": 7}, {"a": [(1, 1), (2, 2)], "phase": [(2, 7)]}),
    ],
)
def test_rows_may_differ_in_shape(path, second, expected):
    append(path, lines([1, 2], {1: {"a": 1, "phase": "train"}, 2: {"phase": "x"} | second}.get))
    found = CurveReader(path, 64).curves().by_metric
    assert {name: curve.kept for name, curve in found.items()} == expected


@pytest.mark.parametrize("name", ['say "hi"', "back\\slash", "", "_1", "损失"])
def test_a_metric_may_have_any_name(path, name):
    append(path, lines([1], lambda _: {name: 3, "other": 4}))
    assert CurveReader(path, 64).curves().by_metric[name].kept == [(1, 3)]


def test_nan_and_infinity_are_marked_and_a_torn_line_is_passed_over(path):
    values = {1: 1.0, 2: math.nan, 3: -math.inf, 4: 4.0}
    append(path, lines([1, 2], lambda report: {"a": values[report]}) + b'{"attempt":\xff\n')
    append(path, lines([3, 4], lambda report: {"a": values[report]}))
    assert CurveReader(path, 64).curves().by_metric == {"a": ([(1, 1), (4, 4)], [], [2, 3])}


def test_metrics_past_the_limit_are_left_out(path):
    append(path, lines([1], lambda _: {f"m{n}": n for n in range(MAX_METRICS + 1)}))
    found = CurveReader(path, 64).curves()
    assert (len(found.by_metric), found.is_complete) == (MAX_METRICS, False)


def test_a_file_shared_among_processes_gives_what_one_would_read(path, monkeypatch):
    append(path, lines(range(1, 15_001), noisy))
    append(path, lines(range(900, 3001), lambda report: {"loss": math.nan, "new": report}, 2))
    append(path, b'{"attempt":2,"rep')
    alone = CurveReader(path, 16)
    expected = [alone.curves(), alone.curves((7_000, 8_000))]
    monkeypatch.setattr(curves, "SHARE_BYTES", 1000)
    monkeypatch.setattr(curves, "cores", lambda: 3)
    shared = CurveReader(path, 16)
    assert [shared.curves(), shared.curves((7_000, 8_000))] == expected
