"""Small tables for notebooks. Every cell is escaped and cut short, and none sets a colour.

Notebooks typeset what lies between dollar signs, except inside `<code>`.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice
from typing import Any

from runward._values.metrics import brief_value, flatten
from runward._values.words import one_line

MAX_ROWS = 20
MAX_COLUMNS = 8
MAX_CHARACTERS = 300

_TABLE = '<table style="color:inherit;margin:0 0 1em">'
_CELL = "text-align:left;vertical-align:top;padding:0.2em 0.8em"
_TEXT = "color:inherit;background:none;white-space:pre-wrap"


def page(title: str, *parts: str) -> str:
    return f"<div><p><strong>{_text(title)}</strong></p>{''.join(parts)}</div>"


def facts(found: Mapping[str, object]) -> str:
    """A row for each that has a value."""
    rows = (_row(_cell("th", name), _cell("td", value)) for name, value in found.items() if value)
    return f"{_TABLE}{''.join(rows)}</table>"


def values(title: str, nested: Mapping[str, Any] | None) -> str:
    flat = flatten(nested or {})
    rows = ([name, brief_value(value)] for name, value in flat.items())
    return table([title, "value"], rows, len(flat))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> str:
    """Only the rows that are shown are taken, of the `count` that there are."""
    if not count:
        return ""
    head = _row(*(_cell("th", name) for name in header))
    body = "".join(_row(*(_cell("td", value) for value in row)) for row in islice(rows, MAX_ROWS))
    more = f"<p>and {count - MAX_ROWS:,} more</p>" if count > MAX_ROWS else ""
    return f"{_TABLE}<thead>{head}</thead><tbody>{body}</tbody></table>{more}"


def columns(rows: Iterable[Mapping[str, Any]], first: Iterable[str] = ()) -> list[str]:
    """The first few of the names that these flat rows have."""
    return list(dict.fromkeys([*first, *(name for row in rows for name in row)]))[:MAX_COLUMNS]


def cells(row: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [brief_value(row[name]) if name in row else "" for name in names]


def _row(*cells: str) -> str:
    return f"<tr>{''.join(cells)}</tr>"


def _cell(tag: str, value: object) -> str:
    return f'<{tag} style="{_CELL}">{_text(value)}</{tag}>'


def _text(value: object) -> str:
    text = one_line(str(value), MAX_CHARACTERS).encode(errors="backslashreplace").decode()
    return f'<code style="{_TEXT}">{escape(text)}</code>'
