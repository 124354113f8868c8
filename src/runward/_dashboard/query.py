"""What a request's query may ask for. All of a page's state is here, so any view can be linked."""

from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec
from starlette.datastructures import QueryParams

from runward._model.data import Data
from runward._model.errors import UsageError

_Text = Annotated[str, msgspec.Meta(max_length=1000)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]


class Query(Data, frozen=True):
    """The checked parameters of a request's query string."""

    q: _Text = ""
    """Words that a run's name or detail must have or, in a comparison, a metric's name."""
    status: _Text = ""
    kind: _Text = ""
    page: _Count = 1
    sort: _Text = ""
    order: Literal["asc", "desc"] = "asc"
    metric: _Text = ""
    parameter: _Text = ""
    rank: _Count = 0
    log: _Text = ""
    first: _Count | None = None
    last: _Count | None = None
    """With `first`, the reports to zoom in on or, in a comparison, a stretch of `x`."""
    run: tuple[_Text, ...] = ()
    """The runs that are picked for a comparison."""
    x: Literal["step", "time"] = "step"
    smoothing: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    log_scale: tuple[str, ...] = ()
    zoom: tuple[str, ...] = ()
    """These two are about single plots. Only the browser reads them, and links keep them."""

    @classmethod
    def parse(cls, given: QueryParams) -> "Query":
        repeated = {name: given.getlist(name) for name in ("run", "log_scale", "zoom")}
        try:
            return msgspec.convert({**given, **repeated}, cls, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"the query is wrong: {error}") from None

    @property
    def window(self) -> tuple[int, int] | None:
        return None if self.first is None or self.last is None else (self.first, self.last)

    def link(self, **changes: object) -> str:
        """Return a link to the same page, with some fields changed."""
        changed = msgspec.structs.replace(self, **changes)
        return "?" + urlencode(msgspec.to_builtins(changed), doseq=True)
