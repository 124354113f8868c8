import math
from dataclasses import dataclass
from enum import IntEnum

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward._values.metrics import MAX_ARRAY_ITEMS, brief, freeze, score, thaw, view

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@dataclass
class Losses:
    train: float


class Phase(IntEnum):
    WARMUP = 1


def round_trip(value):
    """Metrics go through the journal's format and the wire's."""
    stored = msgspec.json.decode(msgspec.json.encode(freeze({"x": value})))
    return thaw(msgspec.msgpack.decode(msgspec.msgpack.encode(stored)))["x"]


@given(values)
def test_plain_values_come_back_as_they_were_nan_included(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.float32(0.5), 0.5),
        (np.float64("-inf"), -math.inf),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.array([[1, 2]]), [[1, 2]]),
        ((1, 2), [1, 2]),
        ({1: 2}, {"1": 2}),
        (Losses(0.5), {"train": 0.5}),
        (Phase.WARMUP, 1),
        (6 * 10**21, 6e21),
        (-(10**400), -math.inf),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_come_back_plain(value, plain):
    assert repr(round_trip(value)) == repr(plain)


def circle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({1}, "set is not a number"),
        (1j, "complex is not a number"),
        (np.ndarray, "type is not a number"),
        (np.zeros(MAX_ARRAY_ITEMS + 1), "it has more than 100,000 items"),
        (circle(), "it is nested more than 32 deep"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(value, problem):
    with pytest.raises(TypeError, match=f"the metric 'x' can't be stored: {problem}"):
        freeze({"x": [value]})


def test_a_config_is_never_refused():
    config = {"lr": 0.1, "act": math.tanh, "tags": {1}, "data": list(range(9999)), "seed": 2**70}
    shown = {"lr": 0.1, "act": "tanh", "tags": "{1}", "data": "[0, 1, 2, 3, 4, 5, ...]"}
    assert view(config) == shown | {"seed": str(2**70)}


def test_a_long_section_of_a_config_keeps_its_keys():
    section = {f"option_{number}": "a value of some length" for number in range(500)}
    words = dict.fromkeys(range(9999), 0)
    shown = view({"in": section | {"data": list(range(9999))}, "words": words})
    assert shown["in"] == section | {"data": "[0, 1, 2, 3, 4, 5, ...]"}
    assert isinstance(shown["words"], str)


@pytest.mark.parametrize(
    ("metrics", "mode", "expected"),
    [
        ({"a/b": 2}, "max", 2),
        ({"a": {"b": 2}}, "min", -2),
        ({"a": {"b": math.inf}}, "min", -math.inf),
        ({"a/b": math.nan}, "max", None),
        ({"a/b": "2"}, "max", None),
        ({}, "max", None),
    ],
)
def test_a_score_is_greater_for_better_and_absent_for_what_cannot_rank(metrics, mode, expected):
    assert score(freeze(metrics), "a/b", mode) == expected


def test_a_line_of_progress_is_short():
    metrics = freeze({"loss": 0.123456, "val": {"acc": math.nan}, "note": "a\nb" * 50, "more": 1})
    assert brief(metrics, limit=3) == f"loss=0.1235 val/acc=nan note={('a b' * 50)[:37]}... ..."
