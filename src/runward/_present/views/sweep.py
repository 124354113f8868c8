"""The view of a sweep: its tally, its best trial, its failures and its table of trials."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from runward._core.history import History
from runward._core.ranking import result_checkpoint
from runward._core.tree import Runs
from runward._model.reports import Row
from runward._model.spec import Objective, SweepSpec
from runward._model.states import State
from runward._present.reasons import headline
from runward._present.trial_failures import failure_groups, parameters
from runward._present.views.base import Fact, View, validation_facts
from runward._store.ranking import Ranking
from runward._values.metrics import brief, brief_value, number
from runward._values.words import columns, counted

MAX_TRIAL_ROWS = 10
MAX_GROUPS = 5
COMPARED_TRIALS = 32
_STANDINGS = ("finished", "errored", "aborted", "running", "paused", "waiting", "never started")


class SweepView(View):
    """Words a sweep by summing its trials up."""

    def progress(self, rows: Mapping[str, Row]) -> list[str]:
        """A table of the best trials, and of those under way."""
        trials, ranking = self.snapshot.trials, Ranking(self.snapshot)
        objective, constants = ranking.objective, _constants(trials)
        active = [name for name, trial in trials.items() if trial.open_attempt][
            : MAX_TRIAL_ROWS // 2
        ]
        ranked = [name for name, _ in ranking.best_first(trials)]
        others = [name for name in dict.fromkeys([*ranked, *trials]) if name not in active]
        table = [
            ["TRIAL", "STATUS", "REPORTS", objective.metric if objective else "METRICS", "CONFIG"]
        ]
        for name in others[: MAX_TRIAL_ROWS - len(active)] + active:
            last = rows.get(name) or trials[name].last
            value = _figure(ranking.row(name), objective)
            reports = str(last.report if last else 0)
            config = _searched(trials[name], constants)
            table.append([name, self.snapshot.of(name).status, reports, value, config])
        hidden = len(trials) - (len(table) - 1)
        return [*columns(table), *([f"and {hidden} more"] if hidden else [])] if trials else []

    def export_fields(self) -> dict[str, Any]:
        ranked = Ranking(self.snapshot).best_first(self.snapshot.trials)
        best_trial = self.folder.of(ranked[0][0]).name if ranked else None
        return {"planned_trials": self._planned, "best_trial": best_trial}

    @property
    def _planned(self) -> int | None:
        assert isinstance(self.run.spec, SweepSpec)
        return self.run.spec.planned

    def _activity(self) -> str:
        return self._interruption() or self._tally()

    def _starting(self) -> str:
        if self.snapshot.trials:
            return f"continuing {self.folder.name} ({self._tally()})"
        planned = f" with {counted(self._planned, 'trial')}" if self._planned else ""
        return f"starting {self.folder.name}{planned}"

    def _own_facts(self) -> list[Fact]:
        snapshot, trials, ranking = self.snapshot, self.snapshot.trials, Ranking(self.snapshot)
        stopped = sum(trial.stopped_early for trial in trials.values())
        found = [("trials", _listed(self._counts(), stopped) or "none")]
        if ranking.objective and (ranked := ranking.best_first(trials)):
            name, row = ranked[0]
            found.append(
                ("best trial", f"{name}, {scored_with(name, row, ranking.objective, trials)}")
            )
            if kept := result_checkpoint(snapshot.of(name).present(), row):
                found.append(
                    ("best checkpoint", self.folder.of(name).locate(kept.manifest.location))
                )
        found += validation_facts(list(trials.values()))
        groups = failure_groups(trials)
        for group in groups[:MAX_GROUPS]:
            errors = self.folder.of(group.trials[0]).errors
            others = f" and {len(group.trials) - 1} more" if len(group.trials) > 1 else ""
            found.append((f"{len(group.trials)} errored", headline(group.failure)))
            found.append(("", f"see {errors}{others}"))
        if len(groups) > MAX_GROUPS:
            more = counted(len(groups) - MAX_GROUPS, "more kind")
            found.append(("", f"and {more} of failure: runward why {self.folder.handle}"))
        return found

    def _tally(self) -> str:
        """'10 trials: 6 finished, 1 errored, 2 running, 1 waiting'."""
        counts = self._counts()
        return (
            f"{counted(counts.total(), 'trial')}: {_listed(counts)}" if +counts else "no trials yet"
        )

    def _counts(self) -> Counter[str]:
        trials = self.snapshot.trials
        counts = Counter(_standing(trial) for trial in trials.values())
        rest = "never started" if self.run.state is State.FINISHED else "waiting"
        counts[rest] += max(0, (self._planned or 0) - len(trials))
        return counts


def scored_with(name: str, row: Row, objective: Objective, among: Runs) -> str:
    """'acc=0.97 with lr=0.01 layers=2', without the parameters that all of `among` share."""
    config = _searched(among[name], _constants(among))
    return f"{objective.metric}={_figure(row, objective)} with {config or 'no parameters'}"


def _standing(trial: History) -> str:
    if trial.is_terminal or trial.state is State.PAUSED:
        return trial.state.lower()
    return "running" if trial.open_attempt or trial.state is State.SHUTTING_DOWN else "waiting"


def _listed(counts: Counter[str], stopped: int = 0) -> str:
    notes = {"finished": f" ({stopped} stopped early)"} if stopped else {}
    return ", ".join(
        f"{counts[word]} {word}{notes.get(word, '')}" for word in _STANDINGS if counts[word]
    )


def _constants(trials: Runs) -> set[str]:
    """The parameters that trials share, judged by the first few and a spread of the rest."""
    listed = list(trials.values())
    sample = listed[:COMPARED_TRIALS] + listed[:: -max(1, len(listed) // COMPARED_TRIALS)]
    first, *others = [parameters(trial) for trial in sample] or [{}]
    return {key for key in first if all(other.get(key) == first[key] for other in others)}


def _searched(trial: History, constants: set[str]) -> str:
    """A line has room for few parameters, and constants would crowd out those that matter."""
    given = parameters(trial)
    return brief({key: given[key] for key in given if key not in constants} or given)


def _figure(row: Row | None, objective: Objective | None) -> str:
    if row is None or objective is None:
        return brief(row.metrics, limit=3) if row else ""
    value = number(row.trial_metrics, objective.metric)
    return "" if value is None else brief_value(value)
