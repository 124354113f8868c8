import pytest

from runward._model.errors import UsageError
from runward._values.units import parse_duration_s, parse_size_mb


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90m", 5400),
        ("1h30m", 5400),
        (" 1 Hour 30 min ", 5400),
        ("1.1h", 3960),
        ("0.2s", 1),
        ("36:00:00", 129_600),
        ("1-12:00:00", 129_600),
        ("1-12:30", 131_400),
        ("1-12", 129_600),
    ],
)
def test_times(text: str, seconds: int) -> None:
    assert parse_duration_s(text) == seconds


@pytest.mark.parametrize(
    ("text", "megabytes"),
    [("4G", 4096), ("4 GiB", 4096), ("512mb", 512), ("1.5T", 1_572_864), ("1k", 1)],
)
def test_sizes(text: str, megabytes: int) -> None:
    assert parse_size_mb(text) == megabytes


def test_what_is_ambiguous_is_refused_with_what_to_write() -> None:
    with pytest.raises(UsageError, match="write 90s, 90m or 90h"):
        parse_duration_s("90")
    with pytest.raises(UsageError, match="write 1m30s or 1h30m"):
        parse_duration_s("1:30")
    with pytest.raises(UsageError, match="write 4M or 4G"):
        parse_size_mb("4")


@pytest.mark.parametrize("text", ["", "soon", "-5m", "0m", "1h30", "1:99:00", "5ms", "4X"])
def test_nonsense_is_refused(text: str) -> None:
    for parse in (parse_duration_s, parse_size_mb):
        with pytest.raises(UsageError, match="above zero"):
            parse(text)
