"""A run summed up in text: when it opens, while it runs, when it ends, and for `runward status`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from runward._core import describe
from runward._core.checkpoints import CheckpointStatus, Kept, best
from runward._core.exit_codes import Exit
from runward._core.history import Histories, History
from runward._core.metrics import Row, brief, brief_value, number
from runward._core.spec import JobSpec, Objective, SweepSpec
from runward._core.states import State
from runward._core.words import counted, duration
from runward._failures import render
from runward._failures.sweep import failure_groups, parameters
from runward._store.snapshot import Snapshot

MAX_TRIAL_ROWS = 10
MAX_GROUPS = 5
COMPARED_TRIALS = 32

Fact = tuple[str, str]


def opening(snapshot: Snapshot) -> str:
    run, name = snapshot.run, snapshot.folder.name
    if run.outcome is not None:
        return f"ending {name}: {snapshot.detail}"
    if isinstance(run.spec, SweepSpec):
        if snapshot.trials:
            return f"continuing {name} ({describe.tally(run.spec, snapshot.trials)})"
        planned = run.spec.planned
        return f"starting {name}" + (f" with {counted(planned, 'trial')}" if planned else "")
    if isinstance(run.spec, JobSpec):
        cluster, job = run.spec.cluster, run.open_attempt and run.open_attempt.job
        where = cluster.scheduler + (f" on {cluster.host}" if cluster.host else "")
        if job and job.sent:
            return f"adopting {name}, which was submitted to {where} before"
        return f"submitting {name} to {where}"
    workers = counted(snapshot.training.resources.workers, "worker")
    if latest := run.latest:
        return f"continuing {name} from {latest.name} (report {latest.row.report}), on {workers}"
    if run.attempts:
        return f"starting {name} again from the beginning, as it has no checkpoint, on {workers}"
    return f"starting {name} on {workers}"


def progress(row: Row) -> str:
    return f"report {row.report}: {brief(row.metrics)}"


def live(snapshot: Snapshot, rows: Mapping[str, Row], elapsed_s: float) -> list[str]:
    title = f"{snapshot.folder.name}  {snapshot.status}  {duration(elapsed_s)}  {snapshot.detail}"
    if isinstance(snapshot.run.spec, SweepSpec):
        return [title, *trial_table(snapshot, rows)]
    return [title, *(progress(row) for row in rows.values())]


def closing(snapshot: Snapshot, took_s: float) -> str:
    run, code = snapshot.run, snapshot.run.exit_code
    assert code is not None
    title = f"{snapshot.folder.name} {snapshot.status} in {duration(took_s)}"
    if run.fatal:  # It has been told already.
        title += f" with exit code {code.status} ({code.name})"
    elif code.status != Exit.ABORTED and (snapshot.trials or not run.attempts[-1].returned):
        title += f": {code.message}"
    return "\n".join([title, *aligned(facts(snapshot))])


def facts(snapshot: Snapshot) -> list[Fact]:
    run, folder = snapshot.run, snapshot.folder
    found = _sweep_facts(snapshot) if isinstance(run.spec, SweepSpec) else _run_facts(snapshot)
    found.append(("path", str(folder.path)))
    if run.state is State.ABORTED or snapshot.status == "UNATTENDED" or _was_cut_short(snapshot):
        found.append(("to go on", f"runward resume {folder.of('.').handle}"))
    return found


def _was_cut_short(snapshot: Snapshot) -> bool:
    """Whether failures ended a sweep that has trials left to run."""
    run, trials = snapshot.run, snapshot.trials
    if not isinstance(run.spec, SweepSpec) or run.state is not State.ERRORED or run.fatal:
        return False
    aborted = any(trial.state is State.ABORTED for trial in trials.values())
    return aborted or len(trials) < (run.spec.planned or 0)


def _run_facts(snapshot: Snapshot) -> list[Fact]:
    run, objective = snapshot.run, snapshot.retention.objective
    found = [("metrics", progress(snapshot.last))] if snapshot.last else []
    if top := best(run.checkpoints.values(), objective):
        found.append(("best checkpoint", _checkpoint(snapshot, top)))
    if run.latest and (top is None or top.manifest is not run.latest):
        found.append(("last checkpoint", _checkpoint(snapshot, run.checkpoints[run.latest.index])))
    if objective and top is None and run.checkpoints and not run.pending:
        found.append(("warning", f"no checkpoint has a number for {objective.metric!r}"))
    if counts := _validation_counts([run]):
        found.append(("validations", counts))
    if restarts := sum(bool(a.decision and a.decision.restarts) for a in run.attempts):
        found.append(("restarts", str(restarts)))
    if snapshot.kind == "job":
        found += _job_facts(snapshot)
    elif run.fatal and render.prints_errors():
        found.append(("full trace", str(snapshot.folder.errors)))
    return found


def _job_facts(snapshot: Snapshot) -> list[Fact]:
    folder = snapshot.folder
    ids = [attempt.job.id for attempt in snapshot.run.attempts if attempt.job and attempt.job.id]
    found = [("job", ", ".join(ids[-5:]))] if ids else []
    found += [("outputs", str(folder.outputs))] if folder.outputs.exists() else []
    return found + ([("log", f"runward logs {folder.handle}")] if folder.logs.exists() else [])


def _checkpoint(snapshot: Snapshot, kept: Kept) -> str:
    metrics = brief(kept.validated | kept.metrics, limit=4)
    return f"{snapshot.folder.locate(kept.manifest.location)}  {metrics}".rstrip()


def _validation_counts(runs: Sequence[History]) -> str:
    counts = Counter(done.status for run in runs for done in run.validations)
    counts[CheckpointStatus.PENDING_VALIDATION] = sum(len(run.pending) for run in runs)
    words = {
        CheckpointStatus.VALIDATED: "done",
        CheckpointStatus.VALIDATION_FAILED: "failed",
        CheckpointStatus.VALIDATION_TIMEOUT: "timed out",
        CheckpointStatus.PENDING_VALIDATION: "pending",
    }
    text = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    failed = [done.checkpoint for run in runs for done in run.validations if done.fault]
    if failed and len(runs) == 1:
        text += f" (see error.txt for {', '.join(failed[:3] + ['...'] * (len(failed) > 3))})"
    return text


def _sweep_facts(snapshot: Snapshot) -> list[Fact]:
    spec, trials = snapshot.run.spec, snapshot.trials
    assert isinstance(spec, SweepSpec)
    tally = describe.tally(spec, trials).partition(": ")[2] or "none"
    if stopped := sum(map(_stopped_early, trials.values())):
        tally = tally.replace("finished", f"finished ({stopped} stopped early)")
    found = [("trials", tally)]
    if spec.objective and (ranked := describe.ranking(trials, spec.objective)):
        name, row = ranked[0]
        found.append(("best trial", f"{name}, {scored(trials[name], row, spec.objective, trials)}"))
        if kept := describe.result_checkpoint(trials[name], row):
            where = snapshot.folder.of(name).locate(kept.manifest.location)
            found.append(("best checkpoint", str(where)))
    if counts := _validation_counts(list(trials.values())):
        found.append(("validations", counts))
    groups = failure_groups(trials)
    for group in groups[:MAX_GROUPS]:
        errors = snapshot.folder.of(group.trials[0]).errors
        others = f" and {len(group.trials) - 1} more" if len(group.trials) > 1 else ""
        found.append((f"{len(group.trials)} failed", group.failure.headline))
        found.append(("", f"see {errors}{others}"))
    if len(groups) > MAX_GROUPS:
        more = counted(len(groups) - MAX_GROUPS, "more kind")
        found.append(("", f"and {more} of failure: runward why {snapshot.folder.handle}"))
    return found


def _stopped_early(trial: History) -> bool:
    return trial.state is State.FINISHED and not any(a.returned for a in trial.attempts)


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


def scored(trial: History, row: Row, objective: Objective, among: Histories | None = None) -> str:
    """'acc=0.97 with lr=0.01 layers=2', without the parameters that all of `among` share."""
    value = brief_value(number(row.trial_metrics, objective.metric))
    config = _searched(trial, _constants(among or {}))
    return f"{objective.metric}={value} with {config or 'no parameters'}"


def trial_table(snapshot: Snapshot, rows: Mapping[str, Row]) -> list[str]:
    """The best trials, and those under way. `rows` has reports newer than the journal's."""
    spec, trials = snapshot.run.spec, snapshot.trials
    assert isinstance(spec, SweepSpec)
    objective, constants = spec.objective, _constants(trials)
    active = [name for name, trial in trials.items() if trial.open_attempt][: MAX_TRIAL_ROWS // 2]
    ranked = [name for name, _ in describe.ranking(trials, objective)] if objective else []
    others = [name for name in dict.fromkeys([*ranked, *trials]) if name not in active]
    table = [["TRIAL", "STATUS", "REPORTS", objective.metric if objective else "METRICS", "CONFIG"]]
    for name in others[: MAX_TRIAL_ROWS - len(active)] + active:
        last = rows.get(name) or trials[name].last
        row = describe.result_row(trials[name], objective, last)
        value = ""
        if row and objective is None:
            value = brief(row.metrics, limit=3)
        elif (
            row and objective and (found := number(row.trial_metrics, objective.metric)) is not None
        ):
            value = brief_value(found)
        reports = str(last.report if last else 0)
        config = _searched(trials[name], constants)
        table.append([name, snapshot.of(name).status, reports, value, config])
    hidden = len(trials) - (len(table) - 1)
    return [*columns(table), *([f"and {hidden} more"] if hidden else [])] if trials else []


def aligned(found: Sequence[Fact]) -> list[str]:
    return [f"  {line}" for line in columns(found)]


def columns(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
