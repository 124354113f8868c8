import math
import random

import cloudpickle
import pytest

from runward._core.verdicts import Continue
from runward._model.errors import UsageError
from runward._model.spec import Objective
from runward.tune.schedulers import ASHAScheduler, MedianStoppingRule

ACC = Objective("acc", "max")


def judge_of(scheduler, objective=ACC):
    scheduler._plan(objective, 1)
    scheduler = cloudpickle.loads(cloudpickle.dumps(scheduler))

    def judge(trial, time, acc=None):
        metrics = {"training_iteration": time, "time_total_s": float(time)}
        verdict = scheduler._judge(str(trial), metrics if acc is None else metrics | {"acc": acc})
        return None if verdict == Continue() else verdict.reason

    return judge


def test_asha_lets_the_best_quarter_go_on():
    judge = judge_of(ASHAScheduler())
    assert [judge(acc, 4, acc) for acc in range(10)] == [None] * 10
    assert judge("third", 4, 7.5) is None
    reason = judge("fourth", 4, 7.25)
    assert reason == "acc=7.25 at training_iteration 4 is not in the best 25% of 12 trials"


def test_asha_can_minimise_and_spares_ties():
    judge = judge_of(ASHAScheduler(), Objective("acc", "min"))
    assert [bool(judge(i, 1, acc)) for i, acc in enumerate([2, 2, 3, 1])] == [0, 0, 1, 0]


def test_asha_judges_the_first_result_from_each_rung_on():
    judge = judge_of(ASHAScheduler(grace_period=2, reduction_factor=3, max_t=20))
    for time in range(1, 20):
        judge("good", time, 1)
    assert [time for time in range(1, 20) if judge("bad", time, 0)] == [2, 6, 18]
    assert [time for time in (5, 10, 15) if judge("sparse", time, 0)] == [5, 10]


def test_asha_stops_at_max_t_even_without_the_metric():
    judge = judge_of(ASHAScheduler(max_t=5))
    assert judge("a", 4) is None
    assert judge("a", 5) == "training_iteration reached max_t=5"
    assert judge_of(ASHAScheduler(max_t=5, stop_last_trials=False))("a", 5, 1) is None


def test_asha_acts_on_a_late_validation_unless_a_newer_one_has_passed():
    judge = judge_of(ASHAScheduler())
    judge("good", 1, 1)
    assert [judge("bad", time) for time in (1, 2, 3)] == [None] * 3
    assert judge("bad", 1, 0)
    assert judge("slow starter", 4, 2) is None
    assert judge("slow starter", 1, 0) is None


@pytest.mark.parametrize("nan", [math.nan, {"$float": "NaN"}])
@pytest.mark.parametrize("mode", ["max", "min"])
def test_nan_ranks_worst(mode, nan):
    for scheduler in ASHAScheduler(), MedianStoppingRule(grace_period=0):
        judge = judge_of(scheduler, Objective("acc", mode))
        judge("early", 1, nan)
        assert [judge(trial, 1, 5) for trial in range(3)] == [None] * 3
        assert "acc=nan" in judge("late", 1, nan)


def test_later_brackets_are_more_patient_and_have_fewer_trials():
    def survivors():
        judge = judge_of(ASHAScheduler(brackets=2))
        return [trial for trial in range(200) if not judge(trial, 1, -trial)]

    assert 30 < len(survivors()) < 80
    assert survivors() == survivors()


def test_the_median_rule_compares_a_best_result_with_averages():
    judge = judge_of(MedianStoppingRule(grace_period=2))
    for trial in range(3):
        for time, acc in enumerate([-100, trial, trial + 2, 100], start=1):
            judge(trial, time, acc)
    assert judge("young", 1, -200) is None
    assert judge("level", 3, 2) is None
    judge("has peaked", 1, 2)
    assert judge("has peaked", 3, 0) is None
    assert judge("behind", 2.5, 0.5) == (
        "acc=0.5 at time_total_s 2.5, and its best so far is worse than "
        "the other trials' median of 1"
    )


def test_the_median_rule_waits_for_enough_trials_to_get_as_far():
    judge = judge_of(MedianStoppingRule(grace_period=0))
    for trial, time in [("a", 1), ("a", 2), ("b", 2), ("c", 1)]:
        judge(trial, time, 1)
    assert judge("bad", 2, 0) is None
    judge("c", 2, 1)
    assert judge("bad", 2, 0)


def test_the_median_rule_spares_equal_trials():
    judge = judge_of(MedianStoppingRule(grace_period=0))
    assert not any(judge(trial, time, 0.1) for trial in range(5) for time in range(1, 20))


def test_the_median_holds_in_a_large_sweep():
    judge, rng = judge_of(MedianStoppingRule(grace_period=0)), random.Random(0)
    for trial in range(2000):
        judge(trial, 1, rng.random())
    assert judge("low", 1, 0.3)
    assert judge("high", 1, 0.7) is None


@pytest.mark.parametrize(
    "make", [lambda: ASHAScheduler(brackets=2), lambda: MedianStoppingRule(grace_period=2)]
)
def test_order_and_repeats_leave_no_trace(make):
    rng = random.Random(0)
    results = [
        (trial, time, rng.choice([math.nan, *range(40)]))
        for trial in range(20)
        for time in [*range(1, 7), 4]
    ]

    def verdicts(history):
        judge = judge_of(make())
        for result in history:
            judge(*result)
        return [judge(f"new {acc}", time, acc) for acc in range(40) for time in (1, 4, 6)]

    expected = verdicts(results)
    assert verdicts(rng.sample(results * 2, 2 * len(results))) == expected
    assert any(expected)
    assert not all(expected)


def test_a_scheduler_may_rank_on_a_metric_of_its_own():
    loss = Objective("loss", "min")
    assert ASHAScheduler()._plan(ACC, 1) == ASHAScheduler(metric="acc")._plan(ACC, 1) == ACC
    assert ASHAScheduler(metric="loss", mode="min")._plan(ACC, 1) == loss
    assert MedianStoppingRule(metric="loss", mode="min")._plan(None, 1) == loss


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ASHAScheduler()._plan(None, 1), "give TuneConfig a metric"),
        (lambda: ASHAScheduler(metric="loss")._plan(ACC, 1), "the sweep has"),
        (lambda: ASHAScheduler(metric="acc", mode="min")._plan(ACC, 1), "the sweep has"),
        (lambda: ASHAScheduler(mode="maximize"), '"max" or "min"'),
        (lambda: ASHAScheduler(max_t=math.inf), "finite"),
        (lambda: ASHAScheduler(grace_period=0), "above 0"),
        (lambda: ASHAScheduler(grace_period=101), "at most max_t=100"),
        (lambda: ASHAScheduler(reduction_factor=1), "above 1"),
        (lambda: MedianStoppingRule(min_samples_required=0), "1 or more"),
        (lambda: MedianStoppingRule(hard_stop=False), "always stopped"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()
