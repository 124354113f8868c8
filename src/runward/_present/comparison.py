"""Tables that set runs side by side, or groups of them."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runward._model.errors import UsageError
from runward._present.summary import Summary
from runward._values.fingerprint import digest
from runward._values.metrics import brief_value
from runward._values.words import one_line

MAX_METRICS = 6
_USUAL_MODES = {
    "max": re.compile(r"accuracy|reward|(^|[\W_])(acc|f1|auc|iou|bleu|score)($|[\W_])", re.I),
    "min": re.compile(r"loss|error|perplexity|(^|[\W_])(err|ppl|r?mse|mae|wer)($|[\W_])", re.I),
}
"""The later wins, as in `iou_loss`."""
_MISSING = "-"


class Column(NamedTuple):
    """A metric's "last", "min" or "max"."""

    metric: str
    which: str

    @property
    def title(self) -> str:
        return self.metric if self.which == "last" else f"{self.which} {self.metric}"

    def of(self, run: Summary) -> float | None:
        return getattr(run.metrics.get(self.metric), self.which, None)


def differing(runs: Sequence[Summary]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({_key(run, name) for run in runs}) > 1]


def versions(runs: Sequence[Summary]) -> dict[Summary, int]:
    """By run, a number that those with the same code share."""
    is_whole = has_all_code(runs)
    codes = {run: _code(run, is_whole) for run in runs}
    order = list(dict.fromkeys(codes.values()))
    return {run: order.index(code) + 1 for run, code in codes.items()}


def has_all_code(runs: Sequence[Summary]) -> bool:
    return all(version.whole for run in runs for version in run.code)


def _code(run: Summary, is_whole: bool) -> tuple[str | None, ...]:
    return tuple(dict.fromkeys(each.whole if is_whole else each.main for each in run.code))


def remarks(runs: Sequence[Summary]) -> Iterator[str]:
    """What a table leaves unsaid about the code."""
    if len(runs) > 1 and len({*versions(runs).values()}) == 1:
        yield "The code is the same." if has_all_code(runs) else "The main file is the same."
    if edited := [run.name for run in runs if len(run.code) > 1]:
        yield f"The code was edited on the way in {_listed(edited)}: see runward show."


def metric_names(runs: Sequence[Summary]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def columns_for(runs: Sequence[Summary], wanted: Sequence[str]) -> list[Column]:
    """`wanted` has names, each of which may end in ":min" or ":max"."""
    known = metric_names(runs)
    modes = {name: mode for name in known for mode, x in _USUAL_MODES.items() if x.search(name)}
    modes |= {each.metric: each.mode for run in runs for each in run.objectives}
    names = [] if wanted else sorted(known, key=lambda name: name not in modes)[:MAX_METRICS]
    for word in wanted:
        name, _, mode = word.rpartition(":")
        if mode in _USUAL_MODES and word not in known:
            modes[word := name] = mode
        if word not in known:
            raise UsageError(f"no run has a number for {word!r}. They have: {_listed(known)}")
        names.append(word)
    return [Column(name, which) for name in names for which in ("last", modes.get(name)) if which]


def table(runs: Sequence[Summary], columns: Sequence[Column]) -> list[list[str]]:
    names, code = differing(runs), versions(runs)
    has_code = len({*code.values()}) > 1
    rows = [
        [
            run.name,
            run.status,
            *[f"version {code[run]}"] * has_code,
            *(setting(run, name) for name in names),
            *(_MISSING if (x := column.of(run)) is None else brief_value(x) for column in columns),
        ]
        for run in runs
    ]
    return [["NAME", "STATUS", *["CODE"] * has_code, *names, *(x.title for x in columns)], *rows]


def grouped(
    runs: Sequence[Summary], keys: Sequence[str], columns: Sequence[Column]
) -> list[list[str]]:
    """Only runs that have finished count. The last column has what else varies among those."""
    known = dict.fromkeys(name for run in runs for name in run.settings)
    if unknown := [key for key in keys if key not in known]:
        raise UsageError(f"no run has the setting {unknown[0]!r}. They have: {_listed([*known])}")
    groups: dict[tuple[object, ...], list[Summary]] = {}
    for run in runs:
        groups.setdefault(tuple(_key(run, key) for key in keys), []).append(run)
    rows = [[*keys, "FINISHED", *(column.title for column in columns), "OVER"]]
    for group in groups.values():
        done = [run for run in group if run.status == "FINISHED"]
        over = differing(done) + ["the code"] * (len({*versions(done).values()}) > 1)
        if repeats := _repeats(done):
            over.append(f"repeats ({_listed(repeats)})")
        rows.append(
            [
                *(setting(group[0], key) for key in keys),
                f"{len(done)} of {len(group)}",
                *(_spread([column.of(run) for run in done]) for column in columns),
                ", ".join(over),
            ]
        )
    return rows


def _repeats(runs: Sequence[Summary]) -> list[str]:
    """Those that differ in nothing from another, as after `--fresh`."""
    names, code = differing(runs), versions(runs)
    keys = {run: (code[run], *(_key(run, name) for name in names)) for run in runs}
    times = Counter(keys.values())
    return [run.name for run in runs if times[keys[run]] > 1]


def setting(run: Summary, name: str) -> str:
    """Two that differ never look alike."""
    text = " ".join(str(run.settings.get(name, _MISSING)).split())
    return text if len(text) <= 60 else f"{text[:15]}...{text[-25:]} {digest(text)[:7]}"


def _key(run: Summary, name: str) -> object:
    value: Any = run.settings.get(name, ...)
    return value if type(value) in (int, float) and not math.isnan(value) else repr(value)


def _spread(values: Sequence[float | None]) -> str:
    """The mean and the sample's standard deviation. One run that has diverged makes it NaN."""
    if not (found := [float(value) for value in values if value is not None]):
        return _MISSING
    text = brief_value(mean := sum(found) / len(found))
    if len(found) > 1 and math.isfinite(mean):
        text += f" ± {statistics.stdev(found):.2g}"
    return text + f" (of {len(found)})" * (len(found) < len(values))


def _listed(names: Sequence[str]) -> str:
    return one_line(", ".join(names), 500) or "none"
