"""Metrics as CSV that is safe to open in a spreadsheet."""

import csv
import json
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

from runward._present.export.lines import Line
from runward._values.metrics import flatten

COLUMNS = ("run", "type", "rank", "checkpoint", "attempt", "report", "time", "elapsed_s")
_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROLS = ("\t", "\r", "\n")


def write_csv(lines: Iterable[Line], out: TextIO) -> None:
    """The last line may bring a new column, so rows wait on disk until the header is known."""
    columns = dict.fromkeys(COLUMNS)
    with tempfile.TemporaryFile("w+") as waiting:
        for line in lines:
            cells = {column: line.get(column) for column in COLUMNS}
            for name, value in flatten(line["metrics"]).items():
                cells[f"metrics/{name}" if name in cells else name] = value
            columns |= dict.fromkeys(cells)
            waiting.write(json.dumps([_cell(cells.get(column)) for column in columns]) + "\n")
        waiting.seek(0)
        writer = csv.writer(out)
        writer.writerow(map(_cell, columns))
        for row in map(json.loads, waiting):
            writer.writerow(row + [None] * (len(columns) - len(row)))


def _cell(value: Any) -> Any:
    """Only text can be a formula, so a negative number is left as it is."""
    if isinstance(value, str):
        return f"'{value}" if _looks_like_formula(value) else value
    return json.dumps(value) if isinstance(value, (list, dict)) else value


def _looks_like_formula(text: str) -> bool:
    return text.startswith(_CONTROLS) or text.lstrip().startswith(_FORMULA_STARTS)
