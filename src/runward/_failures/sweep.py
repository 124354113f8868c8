"""The failures of a sweep's trials, grouped, with the parameter values that set a group apart."""

from typing import Any

import msgspec

from runward._core.faults import Failure
from runward._core.history import Histories, History
from runward._core.metrics import brief_value, flatten
from runward._core.spec import TrialSpec
from runward._core.states import State


class FailureGroup(msgspec.Struct):
    failure: Failure
    """That of the first trial."""
    trials: list[str] = []


def failure_groups(trials: Histories) -> list[FailureGroup]:
    """The largest first."""
    groups: dict[str, FailureGroup] = {}
    for name, trial in trials.items():
        if failure := trial.fatal:
            groups.setdefault(failure.cause.signature, FailureGroup(failure)).trials.append(name)
    return sorted(groups.values(), key=lambda group: -len(group.trials))


def sets_apart(group: FailureGroup, trials: Histories) -> str:
    """'all 6 have batch_size=512; no finished trial does', or nothing if no such thing is true."""
    failed = [parameters(trials[name]) for name in group.trials]
    finished = [parameters(trial) for trial in trials.values() if trial.state is State.FINISHED]
    if not finished:
        return ""
    clues = [
        clue
        for key in failed[0]
        if (clue := _clue(key, [c.get(key) for c in failed], [c.get(key) for c in finished]))
    ] or _pair(failed, finished)
    if not clues:
        return ""
    who = {1: "it has", 2: "both have"}.get(len(failed), f"all {len(failed)} have")
    return f"{who} {' and '.join(clues[:3])}; no finished trial does"


def parameters(trial: History) -> dict[str, Any]:
    assert isinstance(trial.spec, TrialSpec)
    flat = flatten(trial.spec.config)
    return {key.removeprefix("train_loop_config/"): value for key, value in flat.items()}


def _clue(key: str, failed: list[Any], finished: list[Any]) -> str:
    if all(type(value) in (int, float) for value in failed + finished) and len(set(failed)) > 1:
        if min(failed) > max(finished):
            return f"{key}>={brief_value(min(failed))}"
        if max(failed) < min(finished):
            return f"{key}<={brief_value(max(failed))}"
    elif failed.count(failed[0]) == len(failed) and failed[0] not in finished:
        # A value drawn from a range belongs to one trial alone, and so explains nothing.
        drawn = len(failed) == 1 and isinstance(failed[0], float)
        if not drawn or len(set(map(repr, finished))) < len(finished):
            return f"{key}={brief_value(failed[0])}"
    return ""


def _pair(failed: list[dict[str, Any]], finished: list[dict[str, Any]]) -> list[str]:
    """Two values that are harmless apart."""
    shared = [
        (key, value, {i for i, config in enumerate(finished) if config.get(key) == value})
        for key, value in failed[0].items()
        if all(config.get(key) == value for config in failed)
    ]
    for at, (key, value, having) in enumerate(shared):
        for other_key, other_value, other_having in shared[at + 1 :]:
            if having and other_having and having.isdisjoint(other_having):
                return [f"{key}={brief_value(value)}", f"{other_key}={brief_value(other_value)}"]
    return []
