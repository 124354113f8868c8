"""Small phrases that many messages share."""

from collections.abc import Iterable, Sequence
from itertools import groupby

_PACKAGES = {
    "dashboard": "jinja2 prometheus-client starlette uvicorn",
    "mlflow": "mlflow-skinny alembic sqlalchemy",
    "s3": "s3fs",
}
"""Of the extras that aren't named after their one package."""


def needs_extra(what: str, extra: str) -> str:
    """runward is not on PyPI, where its name may be a stranger's."""
    return (
        f"{what} needs the extra {extra!r}. In your checkout of runward, "
        f'run: pip install ".[{extra}]" '
        f"(without a checkout: pip install {_PACKAGES.get(extra, extra)})"
    )


def counted(number: int, noun: str) -> str:
    """'1 worker', '2 workers'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', 'ranks 0, 2, 3', 'ranks 0-3, 7'."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [str(rank) for _, rank in pairs]
        parts += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else span
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(parts)}"


def duration(seconds: float) -> str:
    """'0.4 s', '12 s', '3 min', '2.5 h', '3.1 d'."""
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{_rounded(seconds / size)} {unit}"
    return f"{_rounded(seconds)} s"


def _rounded(number: float) -> str:
    return f"{round(number, 1 if number < 10 else 0):g}"


def one_line(text: str, limit: int = 200) -> str:
    """The first line of `text`, marked where something was cut."""
    first, *rest = text.strip().splitlines() or [""]
    return first[:limit] + " ..." if rest or len(first) > limit else first


def columns(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def size(count: float) -> str:
    """A number of bytes, as in "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"
