import math

from runward._core import events as e
from runward._core import records as r
from runward._core.describe import ranking, result_checkpoint, result_row
from runward._core.spec import Objective
from tests.core.kit import BUG, VALIDATION, Run, row

ACCURACY = Objective("acc", "max")


def trial(*, validations=(), fault=None, **last):
    run = Run(validation=VALIDATION)
    run.start()
    for index, accuracy in enumerate(validations):
        run.commit(validate=True)
        run.send(e.ValidationGone(index, {"acc": accuracy}))
    if fault:
        run.fail(fault)
    run.hear(r.AttemptEnded(row(9, **last), returned=fault is None), e.GroupEnded())
    return run.history


def test_a_validated_metric_gives_the_best_report_and_the_checkpoint_that_earned_it():
    history = trial(validations=[0.5, 0.9, 0.7], loss=1.0)
    result = result_row(history, ACCURACY)
    assert result == row(2, acc=0.9)
    assert result_checkpoint(history, result).manifest.name == "c1"


def test_a_reported_metric_gives_the_last_report_and_the_latest_checkpoint():
    history = trial(validations=[0.9, 0.5], loss=1.0)
    result = result_row(history, Objective("loss", "min"))
    assert result == row(9, loss=1.0)
    assert result_checkpoint(history, result).manifest.name == "c1"


def test_trials_that_failed_or_have_no_score_are_not_ranked():
    trials = {
        "fair": trial(acc=0.5),
        "failed": trial(acc=0.99, fault=BUG),
        "diverged": trial(acc=math.nan),
        "silent": trial(),
        "good": trial(validations=[0.9]),
    }
    assert [name for name, _ in ranking(trials, ACCURACY)] == ["good", "fair"]
