"""The decisions and the bookkeeping, with no client."""

import pytest

from runward._core.trackers import corrections, scope_of, to_continue
from runward._model.errors import RunwardError
from runward._model.states import State
from runward._model.trackers import OwnRun, Point, TrackerRun
from runward._store import trackers
from runward._trackers.base import hiding_credentials
from runward._trackers.mlflow import storable
from runward._trackers.tracked_run import TrackedRun

FINISHED, ERRORED, ABORTED = State.FINISHED, State.ERRORED, State.ABORTED


def own(name, verdict=None, *, attempt=1, status=State.RUNNING, **fields):
    run = TrackerRun("mlflow", {"uri": "here"}, str(name), verdict or status)
    return OwnRun(run, attempt, scope_of([], name), name or "", verdict, **fields)


def continued(runs, name, starts_over=False):
    found = to_continue(runs, 2, scope_of([], name), name or "", starts_over=starts_over)
    return found and runs.index(found)


@pytest.mark.parametrize(
    ("earlier", "name", "expected"),
    [
        ([own("fold 0", FINISHED), own("fold 1")], "fold 0", 0),
        ([own("fold 0", FINISHED), own("fold 1")], "fold 1", 1),
        ([own("fold 0")], "fold 1", None),
        ([own("seed 41", FINISHED)], "seed 42", None),
        ([own("run 2027-01-02 16:38")], "run 2027-01-02 17:05", 0),
        ([own("at 1798915406.21727")], "at 1798915416.0404491", 0),
        ([own("run-3fa9c1")], "run-b07e55", 0),
        ([own("fold 0", attempt=2)], "fold 0", None),
        ([own(None, FINISHED), own(None)], None, None),
        ([own(None, FINISHED)], None, None),
        ([own(None, FINISHED, is_complete=True)], None, 0),
        ([own(None, ERRORED)], None, 0),
        ([own("resnet18")], "resnet50", None),
        ([own("lr=0.00001")], "lr=0.00003", None),
    ],
)
def test_which_run_a_restart_continues(earlier, name, expected):
    assert continued(earlier, name) == expected


def test_unnamed_runs_go_in_order_if_the_code_starts_over():
    assert continued([own(None, FINISHED), own(None)], None, starts_over=True) == 0


def test_only_what_the_code_did_not_settle_is_corrected():
    runs = [
        own("finished by the code", FINISHED),
        own("finished by an earlier fit", status=FINISHED, is_complete=True),
        own("failed earlier", status=ERRORED),
        own("dropped"),
        own("finished by a finally", status=FINISHED, attempt=2),
        own("killed", attempt=2),
    ]
    assert {each.label: status for each, status in corrections(runs, ERRORED)} == {
        "dropped": ABORTED,
        "finished by a finally": ERRORED,
        "killed": ERRORED,
    }


@pytest.mark.parametrize(
    ("uri", "stored"),
    [
        ("https://ada:p@s[s?@host:5000/a", "https://host:5000/a"),
        ("mssql+pyodbc://host/runs?PWD=hunter2", "mssql+pyodbc://host/runs"),
        ("sqlite:///a@b.db", "sqlite:///{here}/a@b.db"),
        ("file:./mlruns", "file:{here}/mlruns"),
        ("mlruns", "{here}/mlruns"),
        ("databricks", "databricks"),
        ("arn:aws:sagemaker:eu:1:server/a", "arn:aws:sagemaker:eu:1:server/a"),
    ],
)
def test_a_stored_uri_has_no_credentials_and_no_relative_path(lab, uri, stored):
    assert storable(uri) == stored.format(here=lab.path)


def test_an_error_that_quotes_a_password_is_told_without_it():
    with pytest.raises(RunwardError, match="to http://host/api failed"), hiding_credentials():
        raise OSError("the request to http://ada:hunter2@host/api failed")


class Flaky:
    run = TrackerRun("mlflow", {}, "id")

    def __init__(self):
        self.is_down, self.steps = False, []

    def configure(self, config):
        pass

    def log(self, points, first):
        if self.is_down:
            raise ConnectionError
        self.steps += [point.step for point in points]


def test_points_that_an_outage_kept_back_are_sent_with_the_next(lab):
    tracker = Flaky()
    run = TrackedRun(lab.path / "run", lambda _: tracker)
    run.add(Point(1, 0, {"x": "1"}))
    tracker.is_down = True
    with pytest.raises(ConnectionError):
        run.add(Point(2, 0, {"x": "nan"}))
    tracker.is_down = False
    run.add(Point(2, 0, {"x": "nan"}))
    run.add(Point(3, 0, {"x": "3"}))
    assert tracker.steps == [1, 2, 3]


def test_a_torn_line_spoils_no_other(lab):
    path = lab.path / "points"
    trackers.PointLog(path).add(Point(1, 0, {"x": "1"}))
    with path.open("a") as file:
        file.write('\n{"step": 2, "ti')
    trackers.PointLog(path).add(Point(2, 0, {"x": "2"}))
    assert [point.step for point in trackers.PointLog(path).since(0)] == [1, 2]
