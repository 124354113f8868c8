"""The first seeds of `make chaos ARGS=simulation`."""

import pytest

from tests.core.simulation import simulate


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_the_promises_hold(first):
    for seed in range(first, first + 100):
        print("seed", seed)
        assert simulate(seed).root.is_terminal


@pytest.mark.parametrize("seed", [1129, 6039, 6294, 7030, 25526])
def test_the_promises_hold_where_they_once_did_not(seed):
    assert simulate(seed).root.is_terminal


def test_a_seed_replays_exactly():
    for seed in range(20):
        assert simulate(seed).journal.lines == simulate(seed).journal.lines
