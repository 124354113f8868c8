"""The view of a map: its counts, its rate, and its failures with their items."""

from collections.abc import Mapping
from typing import Any

from runward._core.task_queue import OTHER_KINDS
from runward._model.reports import Row
from runward._model.spec import MapSpec
from runward._model.tasks import TaskCounts, TaskGroup
from runward._present.reasons import say
from runward._present.views.base import Fact, View
from runward._present.views.training import TrainingView
from runward._values.words import counted, duration, one_line

BAR_WIDTH = 30


class MapView(View):
    """Words a map by its tasks. Its workers are named only when one fails."""

    @property
    def counts(self) -> TaskCounts:
        return self.run.tasks or TaskCounts()

    @property
    def total(self) -> int:
        assert isinstance(self.run.spec, MapSpec)
        return self.run.spec.tasks.count

    def numbers(self) -> dict[str, int]:
        """The tasks by where they stand."""
        counts = self.counts
        running = counts.running if self.snapshot.goes_on else 0
        waiting = max(0, self.total - counts.done - counts.failed - running)
        return {
            "done": counts.done,
            "failed": counts.failed,
            "running": running,
            "waiting": waiting,
        }

    def progress(self, rows: Mapping[str, Row]) -> list[str]:
        counts = self.counts
        ended = counts.done + counts.failed
        share = min(1.0, ended / max(1, self.total))
        bar = ("#" * int(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
        parts = [f"[{bar}] {int(100 * share)}%"]
        if (rate := counts.rate) > 0 and not self.run.pause_wanted:
            pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
            parts.append(f"{pace} a second" if rate >= 0.1 else f"one every {duration(1 / rate)}")
            parts.append(f"{duration((self.total - ended) / rate)} left")
        return [", ".join(parts)]

    def export_fields(self) -> dict[str, Any]:
        failures = [
            {"message": say(group.summary), "count": group.count, "items": list(group.items)}
            for group in self.counts.groups
        ]
        rate = self.counts.rate if self.snapshot.goes_on else None
        return {
            "tasks": {"total": self.total, **self.numbers(), "rate": rate, "failures": failures}
        }

    def _activity(self) -> str:
        workers = sum(bool(each.open_attempt) for each in self.snapshot.tree.workers.values())
        return self._interruption() or f"{self._tally()}, {counted(workers, 'worker')}"

    def _starting(self) -> str:
        verb = "continuing" if self.run.generation > 1 else "starting"
        return f"{verb} {self.folder.name} with {counted(self.total, 'item')}"

    def _own_facts(self) -> list[Fact]:
        found = [("tasks", self._tally())]
        return found + [
            ("" if at else "failed", told(x)) for at, x in enumerate(self.counts.groups)
        ]

    def _tally(self) -> str:
        counts = self.counts
        return f"{counts.done:,} of {self.total:,} done" + f", {counts.failed:,} failed" * bool(
            counts.failed
        )


class WorkerView(TrainingView):
    """Words one of a map's workers."""

    def export_fields(self) -> dict[str, Any]:
        return {"map": self.folder.root.name}


def told(group: TaskGroup) -> str:
    how = "failed in other ways" if group.kind == OTHER_KINDS else one_line(say(group.summary))
    return f"{counted(group.count, 'task')} ({items_of(group)}): {how}"


def items_of(group: TaskGroup) -> str:
    named = [one_line(item, 40) for item in group.items]
    return ", ".join(named + ["..."] * (group.count > len(named)))
