"""The views of a training run and of a trial."""

from itertools import groupby
from typing import Any

from runward._core.lineage import lineage
from runward._core.training.retention import best
from runward._model.checkpoints import KeptCheckpoint
from runward._model.exit_codes import Exit
from runward._model.reports import Metrics
from runward._model.states import State
from runward._present.failures import prints_errors
from runward._present.ledger import straggler_of
from runward._present.reasons import headline, say
from runward._present.views.base import Fact, View, progress_of, validation_facts
from runward._present.views.sweep import lineage_facts
from runward._store.ranking import Ranking
from runward._values.keys import config_without_keys
from runward._values.metrics import brief, thaw
from runward._values.words import counted


class TrainingView(View):
    """Words a training run: its attempts, metrics and checkpoints."""

    def _activity(self) -> str:
        run = self.run
        attempt, failed = run.open_attempt, run.last_failed
        if interruption := self._interruption():
            return interruption
        if run.outcome is not None:
            how = "done" if run.outcome.status == Exit.SUCCESS else "failed"
            return "stopping workers" if attempt else f"workers {how}"
        if run.awaits_turn:
            return "pausing for the scheduler"
        if run.state is State.PREEMPTING:
            return f"warned by {say(run.reason)}, workers may save"
        if run.state is State.RESTARTING and run.attempts[-1].resized:
            return f"resizing {say(run.attempts[-1].resized)}"
        if run.state is State.RESTARTING and failed and failed.failure:
            return f"restarting after {headline(failed.failure)}"
        if run.state is State.RUNNING and attempt:
            size, wanted = len(attempt.workers), run.size_wanted
            asked = f", {wanted} asked for" if wanted not in (0, size) else ""
            return f"attempt {attempt.number}, {counted(size, 'worker')}{asked}"
        return "starting workers" if attempt and not run.waiting else "waiting to start"

    def _starting(self) -> str:
        name, need = self.folder.name, self.snapshot.training.resources
        workers = f"{need.fewest} to " * bool(need.fewest) + counted(need.workers, "worker")
        if self.run.latest:
            return f"starting {name} again, on {workers}"
        if self.run.attempts:
            return (
                f"starting {name} again from the beginning, as it has no checkpoint, on {workers}"
            )
        return f"starting {name} on {workers}"

    def _own_facts(self) -> list[Fact]:
        snapshot = self.snapshot
        run, objective = snapshot.present(), snapshot.retention.objective
        found = [("metrics", progress_of(snapshot.last))] if snapshot.last else []
        if top := best(run.checkpoints.values(), objective):
            found.append(("best checkpoint", self._checkpoint(top)))
        if run.newest and (top is None or top.manifest is not run.newest):
            found.append(("last checkpoint", self._checkpoint(run.checkpoints[run.newest.index])))
        if objective and top is None and run.reported and not run.pending:
            found.append(("warning", f"no checkpoint has a number for {objective.metric!r}"))
        if slow := straggler_of(snapshot):
            found.append(("straggler", slow))
        if sizes := [str(size) for size, _ in groupby(a.size for a in run.attempts if a.size)]:
            found.append(("workers", ", ".join(["..."] * (len(sizes) > 12) + sizes[-12:])))
        found += validation_facts([run]) + self._restarts()
        if run.fatal and prints_errors():
            found.append(("full trace", str(self.folder.errors)))
        return found

    def _checkpoint(self, kept: KeptCheckpoint) -> str:
        metrics = brief(kept.validated | kept.metrics, limit=4)
        return f"{self.folder.locate(kept.manifest.location)}  {metrics}".rstrip()


class TrialView(TrainingView):
    """Words a trial, which is a training run with a place in its sweep's ranking."""

    def metrics(self) -> Metrics | None:
        """Those that the trial is ranked on."""
        row = Ranking(self.snapshot).row(self.folder.run)
        return row.metrics if row else None

    def export_fields(self) -> dict[str, Any]:
        stages = [
            {
                "trial": stage.trial,
                "first_report": stage.first_report,
                "config": thaw(config_without_keys(stage.config), str),
            }
            for stage in lineage(self.snapshot.tree, self.folder.run)
        ]
        return {"sweep": self.folder.root.name, "lineage": stages}

    def _own_facts(self) -> list[Fact]:
        return super()._own_facts() + lineage_facts(self.snapshot.tree, self.folder.run)
