"""What a request's query may ask for. All of a page's state is here, so any view can be linked."""

from collections.abc import Mapping
from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec

from runward._model.data import Data
from runward._model.errors import UsageError

_Text = Annotated[str, msgspec.Meta(max_length=1000)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]


class Query(Data, frozen=True):
    """The checked parameters of a request's query string."""

    q: _Text = ""
    """Words that a run's name or detail must have."""
    status: _Text = ""
    kind: _Text = ""
    page: _Count = 1
    sort: _Text = ""
    order: Literal["asc", "desc"] = "asc"
    metric: _Text = ""
    rank: _Count = 0
    log: _Text = ""
    first: _Count | None = None
    last: _Count | None = None
    """With `first`, the reports to zoom in on."""

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Query":
        try:
            return msgspec.convert(dict(given), cls, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"the query is wrong: {error}") from None

    @property
    def window(self) -> tuple[int, int] | None:
        return None if self.first is None or self.last is None else (self.first, self.last)

    def link(self, **changes: object) -> str:
        """Return a link to the same page, with some fields changed."""
        return "?" + urlencode(msgspec.to_builtins(msgspec.structs.replace(self, **changes)))
