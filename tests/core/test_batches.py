from hypothesis import given
from hypothesis import strategies as st

from runward._core.batches import batch_sizes, last_batch_sizes, steps_for


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 6))
def test_ranks_have_equally_many_batches_unless_there_are_too_few_items(items, size, ranks):
    steps = steps_for(items, size, ranks, False)
    shares = [batch_sizes(len(range(rank, items, ranks)), size, steps) for rank in range(ranks)]
    assert sum(map(sum, shares)) == items
    assert all(1 <= batch <= size for share in shares for batch in share)
    if size > 1 and items >= 2 * ranks:
        assert {len(share) for share in shares} == {steps}
    if size > 2 and items >= 4 * ranks:
        assert min(map(min, shares)) > 1


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 6), st.data())
def test_a_streams_last_items_fill_its_last_steps(items, size, ranks, data):
    ready = data.draw(st.integers(0, ranks - 1))
    sizes = last_batch_sizes(items, size, ranks, ready, False)
    assert sum(sizes) == items
    assert all(1 <= batch <= size for batch in sizes)
    assert (ready + len(sizes)) % ranks == 0 or len(sizes) == items
    kept = last_batch_sizes(items, size, ranks, ready, True)
    assert set(kept) <= {size}
    assert items - sum(kept) < size * ranks
