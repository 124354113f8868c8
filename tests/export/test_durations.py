"""The times that the fold of a journal keeps."""

from runward._core.history import History
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus, Manifest, ValidationRequest
from runward._model.reports import Row
from runward._model.spec import Function, Origin, TrainSpec
from runward._model.states import State

OPENED = r.Opened(TrainSpec(Function("code"), Origin("/", (), "python", "3.11")))


def folded(records):
    history = History(OPENED.spec, 0.0)
    for time, record in records.items():
        history.apply(record, time)
    return history


def test_time_with_no_controller_is_in_no_state():
    history = folded(
        {
            0: OPENED,
            1: r.Moved(State.RUNNING),
            5: r.Noted("the last sign of life"),
            100: OPENED,
            102: r.Moved(State.PAUSED),
            110: r.Moved(State.SHUTTING_DOWN),
            113: r.Moved(State.ABORTED),
            500: OPENED,
        }
    )
    assert history.state_s == {"INITIALIZING": 3, "RUNNING": 4, "PAUSED": 8, "SHUTTING_DOWN": 3}


def test_a_validation_lasts_from_its_last_start():
    manifest = Manifest(0, "first", "first", Row(1, 1, 0.0, 0.0, {}), ValidationRequest())
    history = folded(
        {
            0: OPENED,
            1: r.CheckpointCommitted(manifest),
            2: r.ValidationStarted(0),
            50: OPENED,
            60: r.ValidationStarted(0),
            67: r.ValidationEnded(0, CheckpointStatus.VALIDATED),
        }
    )
    assert [done.duration_s for done in history.validations] == [7]


def test_time_blocked_in_report_adds_up_over_attempts():
    history = folded(
        {
            1: r.AttemptStarted(1),
            2: r.AttemptEnded(Row(1, 5, 0.0, 0.0, {}, blocked_s=0.5)),
            3: r.AttemptStarted(2),
            4: r.AttemptEnded(),
            5: r.AttemptStarted(3),
            6: r.AttemptEnded(Row(3, 9, 0.0, 0.0, {}, blocked_s=0.25)),
        }
    )
    assert sum(attempt.blocked_s for attempt in history.attempts) == 0.75
