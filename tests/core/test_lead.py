import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runward._core.group.lockstep import Lockstep
from runward._core.group.messages import Report
from runward._core.group.rows import MAX_LEAD, RowBuffer


def row(number):
    return b'{"report":%d,"metrics":{"loss":%r}}\n' % (number, 1 / number)


@given(st.lists(st.tuples(st.integers(1, 350), st.integers(0, 350)), max_size=5))
def test_each_row_is_kept_until_the_slowest_rank_has_passed_it(spurts):
    rows, made, slowest = RowBuffer(), 0, 0
    for ahead, behind in spurts:
        for _ in range(ahead):
            made += 1
            rows.add(row(made), made - slowest)
        slowest = min(made, slowest + behind)
        wanted = range(max(slowest, 1), made + 1)
        assert [rows.row(made - number) for number in wanted] == [row(number) for number in wanted]
    assert rows.row(-1) is rows.row(made) is None


def test_a_lead_is_cut_at_the_limit():
    rows, made = RowBuffer(), 2 * MAX_LEAD
    for number in range(1, made + 1):
        rows.add(row(number), number)
    assert (rows.row(MAX_LEAD), rows.row(MAX_LEAD + 1)) == (row(made - MAX_LEAD), None)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_runs_far_ahead_takes_little_memory(rank):
    lockstep, made = Lockstep(size=2, start=0), 5 * MAX_LEAD
    tracemalloc.start()
    for number in range(1, made + 1):
        lockstep.report(Report(rank, row(number), None, None))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (lockstep.floor, lockstep.ceiling) == (0, made)
    assert held < MAX_LEAD * len(row(made)) / 2
