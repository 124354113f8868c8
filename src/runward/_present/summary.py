"""A run in one row, for comparing it with others: its settings, its code and its metrics."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runward._core.experiment import Part, arguments_by_name
from runward._model.reports import Metrics
from runward._model.spec import JobSpec, Objective, SweepSpec, TrialSpec
from runward._present.code_versions import Version, versions_of
from runward._store.code.uses import Uses
from runward._store.snapshot import Snapshot
from runward._values.keys import config_without_keys, without_keys
from runward._values.metrics import flatten, thaw
from runward._values.placeholders import names_in

_CAPTURED = (Part.FIELD, Part.CLOSURE, Part.VARIABLE)


@dataclass
class Span:
    """One metric's values. NaN can be the last, and is neither of the others."""

    last: float
    min: float = math.nan
    max: float = math.nan

    def add(self, value: float) -> None:
        self.last = value
        if not math.isnan(value):
            self.min, self.max = min(value, self.min), max(value, self.max)


class Summary:
    """Each part is read when it is first asked for."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.name, self.status = snapshot.folder.name, snapshot.status
        self.tags = snapshot.settings.tags

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config, the script's arguments, what the function captures, and its config files."""
        spec, own = self._snapshot.settings, self._snapshot.run.spec
        if isinstance(spec, JobSpec):
            return script_settings(spec.argv)
        found: dict[str, Any] = {}
        uses = Uses(spec, self._snapshot.folder)
        for key, text in spec.experiment.items():
            part, _, name = key.partition(":")
            if (part == Part.CONTENT and uses.is_input(name)) or part in (*_CAPTURED, Part.CONFIG):
                found[name] = _literal(text)
        given = script_settings((spec.command or ())[1:])
        is_template = isinstance(own, SweepSpec)
        found |= {k: v for k, v in given.items() if not (is_template and names_in([str(v)]))}
        for config in (spec.config, own.config if isinstance(own, TrialSpec) else None):
            for name, value in flatten(thaw(config or {})).items():
                found[name.removeprefix("train_loop_config/")] = value
        if start := spec.start_from:
            found["start_from"] = f"{start.asked} {start.version[:7]}".strip()
        shown: dict[str, Any] = config_without_keys(found)
        need = own.resources if isinstance(own, TrialSpec) else spec.resources
        return {"workers": f"{need.fewest}:{need.workers}" if need.fewest else need.workers} | shown

    @cached_property
    def metrics(self) -> dict[str, Span]:
        """Of rank 0's reports and their validations, but those that a restart went back over."""
        spans: dict[str, Span] = {}
        for metrics in self._reports():
            for name, value in flatten(thaw(metrics)).items():
                if type(value) in (int, float):
                    spans.setdefault(name, Span(value)).add(value)
        return spans

    @property
    def objectives(self) -> list[Objective]:
        root, kept_by = self._snapshot.tree.root.spec, self._snapshot.retention.objective
        return [*(root.objectives if isinstance(root, SweepSpec) else ()), *filter(None, [kept_by])]

    @cached_property
    def code(self) -> list[Version]:
        return versions_of(self._snapshot)

    def _reports(self) -> Iterator[Metrics]:
        run = self._snapshot.run
        validated = {(x.row.attempt, x.row.report): x.row for x in run.validations}
        for row in self._snapshot.rows():
            if row.attempt >= run.first_scored_attempt:
                yield validated.get((row.attempt, row.report), row).metrics


def script_settings(words: tuple[str, ...]) -> dict[str, Any]:
    return {
        f"argument {name}" if name.isdigit() else name: _number(" ".join(given)) if given else True
        for name, given in arguments_by_name(without_keys(words)).items()
    }


def _number(text: str) -> Any:
    """So that `1e-3` and `0.001` are one setting."""
    for kind in (int, float):
        with suppress(ValueError):
            return value if math.isfinite(value := kind(text)) else text
    return text


def _literal(fingerprint: str) -> Any:
    is_text = len(fingerprint) > 1 and fingerprint[0] == fingerprint[-1] == "'"
    return fingerprint[1:-1] if is_text else _number(fingerprint)
