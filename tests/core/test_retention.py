import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward._core import events as e
from runward._core import instructions as i
from runward._core.training.retention import best
from runward._model.spec import Objective, RetentionPolicy, ValidationSpec
from runward._values.metrics import freeze
from tests.core.kit import BUG, Run, only

ACCURACY = Objective("acc", "max")
FAILS = "its validation fails"
UNASKED = "it is not validated"

results = st.lists(st.sampled_from([0.1, 0.2, 0.3, math.nan, FAILS, UNASKED]), max_size=8)
objectives = st.sampled_from([None, ACCURACY, Objective("acc", "min")])
retentions = st.builds(RetentionPolicy, st.integers(1, 3), objectives, objectives)


def started(retention):
    run = Run(retention=retention, validation=ValidationSpec("validate", max_in_flight=99))
    run.start()
    return run


def left_after(results, retention, random=None):
    """Each validation settles at once or, given `random`, whenever it likes."""
    run = started(retention)
    while run.history.next_index < len(results) or run.history.pending:
        pending, index = (
            [manifest.index for manifest in run.history.pending],
            run.history.next_index,
        )
        if index < len(results) and (not pending or (random and random.random() < 0.6)):
            out = run.commit(validate=results[index] is not UNASKED)
        else:
            pending.remove(index := random.choice(pending) if random else pending[0])
            if results[index] is FAILS:
                out = run.send(e.ValidationGone(index, fault=BUG))
            else:
                out = run.send(e.ValidationGone(index, freeze({"acc": results[index]})))
        deleted = {order.manifest.index for order in only(i.DeleteCheckpoint, out)}
        assert not deleted & {*pending, run.history.next_index - 1}
    return list(run.history.checkpoints)


@given(results, retentions, st.randoms(use_true_random=True))
def test_what_is_left_does_not_depend_on_the_order_of_validations(results, retention, random):
    assert left_after(results, retention, random) == left_after(results, retention)


@given(results, st.integers(1, 3), st.randoms(use_true_random=True))
def test_the_best_scores_are_kept_with_at_most_the_latest_beside_them(results, keep, random):
    def top(values):
        return sorted(v for v in values if isinstance(v, float) and not math.isnan(v))[-keep:]

    left = left_after(results, RetentionPolicy(keep, ACCURACY), random)
    assert top(results[index] for index in left) == top(results)
    assert min(keep, len(results)) <= len(left) <= keep + 1


@pytest.mark.parametrize(
    ("results", "retention", "left"),
    [
        ([UNASKED] * 3, RetentionPolicy(), [0, 1, 2]),
        ([UNASKED] * 4, RetentionPolicy(2), [2, 3]),
        ([0.3, 0.1, 0.2], RetentionPolicy(1, Objective("acc", "min")), [1, 2]),
        ([0.3, 0.3, 0.1], RetentionPolicy(1, ACCURACY), [1, 2]),
        ([0.1, math.nan, math.nan], RetentionPolicy(1, ACCURACY), [0, 2]),
        ([0.1, 0.2, FAILS, FAILS, FAILS], RetentionPolicy(2, ACCURACY), [0, 1, 4]),
        ([0.1, FAILS, FAILS], RetentionPolicy(1), [0, 2]),
        ([0.3, 0.1, 0.2], RetentionPolicy(1, ranked_on=ACCURACY), [0, 2]),
    ],
)
def test_what_is_kept(results, retention, left):
    assert left_after(results, retention) == left


def test_a_reported_metric_ranks_checkpoints_too():
    run = started(RetentionPolicy(1, Objective("loss", "min")))
    for loss in (0.5, 0.1, math.nan, 0.7):
        run.commit(loss=loss)
    assert list(run.history.checkpoints) == [1, 3]


def test_no_checkpoint_is_best_when_none_has_a_score():
    run = started(RetentionPolicy())
    run.commit(acc=math.nan)
    assert best(run.history.checkpoints.values(), ACCURACY) is None
