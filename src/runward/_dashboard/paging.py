"""Long tables, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

PAGE_ROWS = 100
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Page(Generic[_Item]):
    """The rows of a long table that are shown at once."""

    rows: Sequence[_Item]
    number: int
    """The first page is number 1."""
    before: int
    """The number of rows on earlier pages."""
    total: int

    @property
    def has_next(self) -> bool:
        return self.before + len(self.rows) < self.total


def page_of(items: Sequence[_Item], number: int) -> Page[_Item]:
    """A number past the end gives the last page, since a live table may shrink."""
    number = max(1, min(number, -(-len(items) // PAGE_ROWS)))
    before = (number - 1) * PAGE_ROWS
    return Page(items[before : before + PAGE_ROWS], number, before, len(items))
