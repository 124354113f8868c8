"""A sweep summed up in text: its tally, its best trial, its failures and its table."""

import math
from collections.abc import Mapping

from runward._core.history import Histories, History
from runward._core.ranking import merit, result_checkpoint
from runward._model.reports import Row
from runward._model.spec import Objective, SweepSpec
from runward._model.states import State
from runward._present import detail
from runward._present.trial_failures import failure_groups, parameters
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import brief, brief_value, number
from runward._values.words import columns, counted

MAX_TRIAL_ROWS = 10
MAX_GROUPS = 5
COMPARED_TRIALS = 32


def facts(snapshot: Snapshot) -> list[tuple[str, str]]:
    spec, trials = snapshot.run.spec, snapshot.trials
    assert isinstance(spec, SweepSpec)
    tally = detail.tally(snapshot.run, trials).partition(": ")[2] or "none"
    if stopped := sum(trial.stopped_early for trial in trials.values()):
        tally = tally.replace("finished", f"finished ({stopped} stopped early)")
    found = [("trials", tally)]
    if spec.objective and (ranked := Ranking(snapshot).best_first(trials)):
        name, row = ranked[0]
        found.append(("best trial", f"{name}, {scored(name, row, spec.objective, trials)}"))
        if kept := result_checkpoint(snapshot.of(name).present(), row):
            where = snapshot.folder.of(name).locate(kept.manifest.location)
            found.append(("best checkpoint", str(where)))
    if counts := detail.validation_tally(list(trials.values())):
        found.append(("validations", counts))
    groups = failure_groups(trials)
    for group in groups[:MAX_GROUPS]:
        errors = snapshot.folder.of(group.trials[0]).errors
        others = f" and {len(group.trials) - 1} more" if len(group.trials) > 1 else ""
        found.append((f"{len(group.trials)} errored", group.failure.headline))
        found.append(("", f"see {errors}{others}"))
    if len(groups) > MAX_GROUPS:
        more = counted(len(groups) - MAX_GROUPS, "more kind")
        found.append(("", f"and {more} of failure: runward why {snapshot.folder.handle}"))
    return found


def _constants(trials: Histories) -> set[str]:
    """The parameters that trials share, judged by the first few and a spread of the rest."""
    listed = list(trials.values())
    sample = listed[:COMPARED_TRIALS] + listed[:: -max(1, len(listed) // COMPARED_TRIALS)]
    first, *others = [parameters(trial) for trial in sample] or [{}]
    return {key for key in first if all(other.get(key) == first[key] for other in others)}


def _searched(trial: History, constants: set[str]) -> str:
    """A line has room for few parameters, and constants would crowd out those that matter."""
    given = parameters(trial)
    return brief({key: given[key] for key in given if key not in constants} or given)


def scored(name: str, row: Row, objective: Objective, among: Histories) -> str:
    """'acc=0.97 with lr=0.01 layers=2', without the parameters that all of `among` share."""
    value = brief_value(number(row.trial_metrics, objective.metric))
    config = _searched(among[name], _constants(among))
    return f"{objective.metric}={value} with {config or 'no parameters'}"


def trial_table(snapshot: Snapshot, rows: Mapping[str, Row]) -> list[str]:
    """The best trials, and those under way. `rows` has reports newer than the journal's."""
    spec, trials = snapshot.run.spec, snapshot.trials
    assert isinstance(spec, SweepSpec)
    objective, constants = spec.objective, _constants(trials)
    active = [name for name, trial in trials.items() if trial.open_attempt][: MAX_TRIAL_ROWS // 2]
    ranking = Ranking(snapshot)
    ranked = [name for name, _ in ranking.best_first(trials)]
    others = [name for name in dict.fromkeys([*ranked, *trials]) if name not in active]
    table = [["TRIAL", "STATUS", "REPORTS", objective.metric if objective else "METRICS", "CONFIG"]]
    for name in others[: MAX_TRIAL_ROWS - len(active)] + active:
        last = rows.get(name) or trials[name].last
        value = _figure(ranking.row(name), objective)
        reports = str(last.report if last else 0)
        config = _searched(trials[name], constants)
        table.append([name, snapshot.of(name).status, reports, value, config])
    hidden = len(trials) - (len(table) - 1)
    return [*columns(table), *([f"and {hidden} more"] if hidden else [])] if trials else []


def _figure(row: Row | None, objective: Objective | None) -> str:
    if row is None or objective is None:
        return brief(row.metrics, limit=3) if row else ""
    value = number(row.trial_metrics, objective.metric)
    return "" if value is None else brief_value(value)


def best_score(snapshot: Snapshot) -> float:
    """That of the trials which have finished, greater for better."""
    spec = snapshot.run.spec
    if not isinstance(spec, SweepSpec) or spec.objective is None:
        return -math.inf
    finished = (name for name, trial in snapshot.trials.items() if trial.state is State.FINISHED)
    ranked = Ranking(snapshot).best_first(finished)
    return merit(ranked[0][1], spec.objective)[1] if ranked else -math.inf
