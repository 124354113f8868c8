import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from runward._core.group.lead import MAX_LEAD, Lead


def row(number):
    return b'{"report":%d,"metrics":{"loss":%r}}\n' % (number, 1 / number)


@given(st.lists(st.tuples(st.integers(1, 350), st.integers(0, 350)), max_size=5))
def test_each_row_is_kept_until_the_slowest_rank_has_passed_it(spurts):
    rows, made, slowest = Lead(), 0, 0
    for ahead, behind in spurts:
        for _ in range(ahead):
            made += 1
            rows.add(row(made), made - slowest)
        slowest = min(made, slowest + behind)
        wanted = range(max(slowest, 1), made + 1)
        assert [rows.row(made - number) for number in wanted] == [row(number) for number in wanted]
    assert rows.row(-1) is rows.row(made) is None


def test_a_long_lead_is_cut_at_the_limit_and_takes_less_room_than_its_text():
    rows, made = Lead(), 3 * MAX_LEAD
    tracemalloc.start()
    for number in range(1, made + 1):
        rows.add(row(number), number)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (rows.row(MAX_LEAD), rows.row(MAX_LEAD + 1)) == (row(made - MAX_LEAD), None)
    assert held < MAX_LEAD * len(row(made)) / 2
