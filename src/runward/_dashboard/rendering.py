"""Rendering the Jinja templates, and their filters. Every value is escaped."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from runward._dashboard.cells import digits_for, spelled
from runward._os.terminal import without_codes
from runward._present.failures import in_full
from runward._present.reasons import say
from runward._present.views import view_of
from runward._values.keys import without_keys
from runward._values.metrics import brief_value, flatten
from runward._values.words import counted, duration, name_ranks, one_line


def render(template: str, **context: Any) -> bytes:
    # A folder's name may have bytes in it that are no text.
    return _TEMPLATES.get_template(template).render(context).encode(errors="replace")


def _plain(value: Any) -> Any:
    """Whatever a page shows may have been written for a terminal."""
    return without_codes(value) if type(value) is str else value


def _link(name: str) -> str:
    return "/runs/" + quote(name, errors="replace")


def _from_home(path: Path) -> Path:
    home = Path.home()
    return "~" / path.relative_to(home) if path.is_relative_to(home) else path


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 10 else f"{duration(seconds)} ago"


def _clock(moment: float) -> str:
    return time.strftime("%b %d, %H:%M:%S", time.localtime(moment))


def _abridged(text: str, limit: int) -> str:
    """Names that are alike often differ at their end, so a single line is cut in its middle."""
    if len(text) <= limit or "\n" in text:
        return one_line(text, limit)
    return f"{text[: limit * 2 // 3]} ... {text[-(limit // 3) :]}"


def _digits(rows: Sequence[Any], columns: list[str]) -> dict[str, int]:
    return {column: digits_for(row.cell(column) for row in rows) for column in columns}


def _pace(rate: float) -> str:
    if rate < 0.1:
        return f"one every {duration(1 / rate)}"
    return f"{rate:,.0f} a second" if rate >= 10 else f"{rate:.2g} a second"


def _hosts(workers: list[dict[str, Any]]) -> list[str]:
    """'ranks 0-3 on node1', for each host."""
    ranks: dict[str, list[int]] = {}
    for worker in workers:
        ranks.setdefault(worker["host"], []).append(worker["rank"])
    return [f"{name_ranks(there)} on {host}" for host, there in ranks.items()]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("runward._dashboard"),
    autoescape=True,
    auto_reload=False,
    finalize=_plain,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    abridged=_abridged,
    ago=_ago,
    brief=brief_value,
    clock=_clock,
    command_line=lambda words: shlex.join(without_keys(words)),
    counted=counted,
    detail=lambda snapshot: view_of(snapshot).detail(),
    digits=_digits,
    duration=duration,
    flatten=flatten,
    from_home=_from_home,
    grouped="{:,}".format,
    hosts=_hosts,
    in_full=in_full,
    link=_link,
    one_line=one_line,
    pace=_pace,
    plain=without_codes,
    say=say,
    spelled=spelled,
)
for _name in _TEMPLATES.list_templates():  # So that no request waits for one to be compiled.
    _TEMPLATES.get_template(_name)
