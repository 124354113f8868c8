import pytest

from runward._values.words import duration, name_ranks, one_line


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([1], "rank 1"), ([3, 0, 2], "ranks 0, 2, 3"), ([0, 1, 2, 3, 7], "ranks 0-3, 7")],
)
def test_three_ranks_in_a_row_make_a_span(ranks, text):
    assert name_ranks(ranks) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.44, "0.4 s"), (90.4, "90 s"), (180, "3 min"), (9000, "2.5 h"), (270_000, "3.1 d")],
)
def test_a_duration_has_two_digits_or_so(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(
    ("text", "line"), [("", ""), ("\n abc\n", "abc"), ("a\nb", "a ..."), ("abcd", "abc ...")]
)
def test_one_line_marks_what_it_cuts(text, line):
    assert one_line(text, limit=3) == line
