import math

from runward._core import events as e
from runward._core.ranking import best_validation, merit, result_checkpoint
from runward._model import records as r
from runward._model.spec import Objective
from tests.core.kit import VALIDATION, Run, row

ACCURACY = Objective("acc", "max")


def trial(*, validations=(), **last):
    run = Run(validation=VALIDATION)
    run.start()
    for index, accuracy in enumerate(validations):
        run.commit(validate=True)
        run.send(e.ValidationGone(index, {"acc": accuracy}))
    run.hear(r.AttemptEnded(row(9, **last), returned=True), e.GroupEnded())
    return run.history


def test_a_validated_metric_gives_the_best_report_and_the_checkpoint_that_earned_it():
    history = trial(validations=[0.5, 0.9, 0.7], loss=1.0)
    result = best_validation(history, ACCURACY, history.last)
    assert result == row(2, acc=0.9)
    assert result_checkpoint(history, result).manifest.name == "c1"


def test_a_reported_metric_gives_the_latest_checkpoint():
    history = trial(validations=[0.9, 0.5], loss=1.0)
    assert result_checkpoint(history, history.last).manifest.name == "c1"


def test_nan_and_no_score_come_after_any_number():
    rows = [row(1, acc=-math.inf), row(1, acc=0.5), row(1, acc=math.nan), row(1), None]
    assert [merit(each, ACCURACY)[0] for each in rows] == [True, True, False, False, False]
    assert max(rows, key=lambda each: merit(each, ACCURACY)) == rows[1]


def test_a_trial_with_no_validation_is_not_ranked_on_its_training_value():
    history = trial(acc=0.99, loss=1.0)
    assert best_validation(history, ACCURACY, history.last) == row(9, loss=1.0)
