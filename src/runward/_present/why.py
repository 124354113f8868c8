"""Why a run stands as it does: the cause, what was decided about it, and what to do next."""

from collections.abc import Iterator

from runward._core.history import Attempt
from runward._model.data import Data
from runward._model.faults import Failure, alike
from runward._present import failures
from runward._present.next_step import next_step
from runward._present.reasons import headline, say
from runward._present.trial_failures import failure_groups, sets_apart
from runward._present.views.map import items_of, told
from runward._store.snapshot import Snapshot
from runward._values.words import counted

MAX_ATTEMPTS = 5
MAX_GROUPS = 10


class Finding(Data, frozen=True):
    text: str
    failure: Failure | None = None
    trials: tuple[str, ...] = ()
    """Those of a sweep that failed in this way."""


def findings(snapshot: Snapshot) -> list[Finding]:
    return [
        *_attempts(snapshot),
        *_trials(snapshot),
        *_tasks(snapshot),
        *_validations(snapshot),
        *(Finding(f"Warning: {say(warning)}") for warning in snapshot.run.warnings),
    ]


def _attempts(snapshot: Snapshot) -> Iterator[Finding]:
    """The last failure in full, and those before it in a line each."""
    failed = [attempt for attempt in snapshot.run.attempts if attempt.failure][-MAX_ATTEMPTS:]
    for attempt in failed:
        assert attempt.failure is not None
        if attempt is failed[-1] and snapshot.run.success is None:
            cause = failures.cause(attempt.failure) + "\n"
        else:
            cause = headline(attempt.failure) + ". "
        text = f"Attempt {attempt.number}: {cause}{_decided(snapshot, attempt)}"
        yield Finding(text, attempt.failure)


def _decided(snapshot: Snapshot, attempt: Attempt) -> str:
    assert attempt.failure is not None
    assert attempt.decision is not None
    if attempt.decision.restarts and attempt is not snapshot.run.attempts[-1]:
        return "It was submitted again." if attempt.job else "The workers were restarted."
    cause, is_paused = attempt.failure.cause, snapshot.run.pause_wanted
    return failures.decided(attempt.decision, cause, snapshot.settings, is_paused=is_paused)


def _trials(snapshot: Snapshot) -> Iterator[Finding]:
    groups = failure_groups(snapshot.trials)
    for group in groups[:MAX_GROUPS]:
        first = snapshot.of(group.trials[0])
        names = ", ".join(group.trials[:5] + ["..."] * (len(group.trials) > 5))
        clue = sets_apart(group, snapshot.trials)
        lines = [
            f"{counted(len(group.trials), 'trial')} errored ({names}){': ' + clue if clue else ''}",
            failures.cause(group.failure),
            _decided(first, first.run.last_failed) if first.run.last_failed else "",
            f"Full trace: {first.folder.errors}",
        ]
        yield Finding("\n".join(lines), group.failure, tuple(group.trials))
    if len(groups) > MAX_GROUPS:
        yield Finding(f"And {counted(len(groups) - MAX_GROUPS, 'rarer kind')} of failure.")


def _tasks(snapshot: Snapshot) -> Iterator[Finding]:
    firsts = {each.kind: each for each in snapshot.run.task_failures}
    for group in snapshot.run.tasks.groups if snapshot.run.tasks else ():
        if (first := firsts.get(group.kind)) and first.fault:
            title = f"{counted(group.count, 'task')} failed ({items_of(group)})"
            trace = failures.told([first.fault], f"The task {first.item!r}")
            yield Finding(f"{title}\n{trace}", Failure((first.fault,)))
        else:
            yield Finding(told(group))


def _validations(snapshot: Snapshot) -> Iterator[Finding]:
    runs = {"": snapshot.run} | {f"{name}/": trial for name, trial in snapshot.trials.items()}
    failed = [
        (prefix + done.checkpoint, done.fault)
        for prefix, run in runs.items()
        for done in run.validations
        if done.fault
    ]
    for group in alike(fault for _, fault in failed)[:MAX_GROUPS]:
        first = next(name for name, fault in failed if fault is group[0])
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        trace = failures.told(group, f"Validation of {first}{others}")
        yield Finding(f"{trace}\nTraining went on.", Failure((group[0],)))


def what_next(snapshot: Snapshot) -> str:
    lines = [f"Next: {step}"] if (step := next_step(snapshot)) else []
    if snapshot.run.fatal and snapshot.kind != "job":
        lines.append(f"Full trace: {snapshot.folder.errors}")
    return "\n".join(lines)
