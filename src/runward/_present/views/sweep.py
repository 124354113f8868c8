"""The view of a sweep: its tally, its best trial, its failures and its table of trials."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runward._core.history import History
from runward._core.lineage import Stage, lineage
from runward._core.ranking import result_checkpoint
from runward._core.tree import Runs
from runward._model.reports import Row
from runward._model.spec import Objective, SweepSpec
from runward._model.states import State
from runward._present.reasons import headline
from runward._present.trial_failures import failure_groups, flat, parameters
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
        objectives, constants = ranking.objectives, _constants(trials)
        active = [name for name, trial in trials.items() if trial.open_attempt][
            : MAX_TRIAL_ROWS // 2
        ]
        ranked = [name for name, _ in ranking.best_first(trials) or ranking.front(trials)]
        others = [name for name in dict.fromkeys([*ranked, *trials]) if name not in active]
        measured = [objective.metric for objective in objectives] or ["METRICS"]
        table = [["TRIAL", "STATUS", "REPORTS", *measured, "CONFIG"]]
        for name in others[: MAX_TRIAL_ROWS - len(active)] + active:
            last = rows.get(name) or trials[name].last
            values = [_figure(ranking.row(name), objective) for objective in objectives or [None]]
            reports = str(last.report if last else 0)
            config = _searched(trials[name], constants)
            table.append([name, self.snapshot.of(name).status, reports, *values, config])
        hidden = len(trials) - (len(table) - 1)
        return [*columns(table), *([f"and {hidden} more"] if hidden else [])] if trials else []

    def export_fields(self) -> dict[str, Any]:
        ranking, trials = Ranking(self.snapshot), self.snapshot.trials
        ranked = ranking.best_first(trials)
        best_trial = self.folder.of(ranked[0][0]).name if ranked else None
        fields: dict[str, Any] = {"planned_trials": self._planned, "best_trial": best_trial}
        if ranking.objectives[1:]:
            fields["pareto_front"] = [
                self.folder.of(name).name for name, _ in ranking.front(trials)
            ]
        return fields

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
                ("best trial", f"{name}, {scored_with(name, row, ranking.objectives, trials)}")
            )
            found += _mean_of_repeats(ranked, ranking) + lineage_facts(trials, name)
            if kept := result_checkpoint(snapshot.of(name).present(), row):
                found.append(
                    ("best checkpoint", self.folder.of(name).locate(kept.manifest.location))
                )
        elif ranking.objectives[1:] and (front := ranking.front(trials)):
            lines = [
                f"{name}, {scored_with(name, row, ranking.objectives, trials)}"
                for name, row in front[:MAX_TRIAL_ROWS]
            ]
            lines += [f"and {len(front) - len(lines)} more"] * (len(front) > len(lines))
            found += [("" if at else "Pareto front", line) for at, line in enumerate(lines)]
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


def scored_with(name: str, row: Row, objectives: Sequence[Objective], among: Runs) -> str:
    """'acc=0.97 with lr=0.01 layers=2', without the parameters that all of `among` share."""
    config = _searched(among[name], _constants(among))
    scores = " ".join(f"{each.metric}={_figure(row, each)}" for each in objectives)
    return f"{scores} with {config or 'no parameters'}"


def lineage_facts(trials: Runs, name: str) -> list[Fact]:
    """The last stages of a trial that was cloned."""
    stages = lineage(trials, name)
    varied = varied_in(stages)
    lines = [
        f"from report {stage.first_report}: {stage.trial} with "
        + brief({key: value for key, value in flat(stage.config).items() if key in varied})
        for stage in stages[-MAX_TRIAL_ROWS:]
    ]
    lines = [counted(len(stages) - len(lines), "earlier stage")] * (
        len(stages) > len(lines)
    ) + lines
    return [("" if at else "lineage", line) for at, line in enumerate(lines)] if stages[1:] else []


def varied_in(stages: Sequence[Stage]) -> list[str]:
    """The parameters that mutations have changed."""
    first, *later = (flat(stage.config) for stage in stages)
    return [key for key in first if any(config.get(key) != first[key] for config in later)]


def _mean_of_repeats(ranked: list[tuple[str, Row]], ranking: Ranking) -> list[Fact]:
    if ranking.repeat == 1 or ranking.objective is None:
        return []
    metric, group = ranking.objective.metric, ranking.group_of(ranked[0][0])
    rows = [row for name, row in ranked[: ranking.repeat] if ranking.group_of(name) == group]
    mean = sum(number(row.trial_metrics, metric) or 0.0 for row in rows) / len(rows)
    return [("its mean", f"{metric}={brief_value(mean)} over {counted(len(rows), 'repeat')}")]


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
