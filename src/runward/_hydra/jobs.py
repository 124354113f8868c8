"""Hydra's jobs as trials' configs, and the searcher that hands them out."""

import itertools
import queue
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runward._core.children.search import Config, SearchRule, Warn
from runward._model.reports import Metrics
from runward._model.spec import Objective
from runward._values.metrics import view

Identity = tuple[str, int]

later_batches: dict[str, "queue.SimpleQueue[list[Job] | None]"] = {}
"""By token, the queues that sweepers in this process feed. None is the end of one."""


class Job(dict[str, Any]):
    """A job's overrides by key. It also keeps them as they were written."""

    overrides: Sequence[str] = ()
    number: int = 0


class Identities:
    """Tells jobs apart by their values and, if the same values come again, by their count."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def of(self, shown: Metrics) -> Identity:
        text = repr(sorted(shown.items()))
        self._counts[text] += 1
        return text, self._counts[text]


@dataclass
class JobList(SearchRule):
    """Suggests the jobs that have no trial yet: those it was given, then any that are fed to it."""

    jobs: list[Job]
    settings: Config
    """The app's config, but for what the jobs override."""
    token: str | None = None

    @property
    def _own_settings(self) -> Config:
        return self.settings

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        return None if self.token else len(self.jobs)

    def _skip_covered(self, configs: Sequence[Metrics], planned: int | None) -> int | None:
        covered, asked = (map(Identities().of, each) for each in (configs, map(view, self.jobs)))
        return planned and len({*covered, *asked})

    def _start(self, seed: int, warn: Warn) -> None:
        self._recalled, self._covered = Identities(), set[Identity]()
        self._left = self._uncovered()

    def _recall(self, index: int, config: Config) -> None:
        self._covered.add(self._recalled.of(view(config)))

    def _suggest(self, index: int) -> Config | None:
        if (job := next(self._left, None)) is not None:
            job.number = index
        return job

    def _uncovered(self) -> Iterator[Job]:
        asked, later = Identities(), later_batches.get(self.token or "")
        for batch in itertools.chain([self.jobs], iter(later.get, None) if later else ()):
            yield from (job for job in batch if asked.of(view(job)) not in self._covered)
