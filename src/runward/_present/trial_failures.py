"""The failures of a sweep's trials, grouped, with the parameter values that set a group apart."""

from typing import Any

import msgspec

from runward._core.history import History
from runward._core.tree import Runs
from runward._model.faults import Failure
from runward._model.reports import Metrics
from runward._model.spec import TrialSpec
from runward._model.states import State
from runward._values.keys import config_without_keys
from runward._values.metrics import brief_value, flatten

MAX_CLUES = 3


class FailureGroup(msgspec.Struct):
    failure: Failure
    """That of the first trial."""
    trials: list[str] = []


def failure_groups(trials: Runs) -> list[FailureGroup]:
    """The largest first."""
    groups: dict[str, FailureGroup] = {}
    for name, trial in trials.items():
        if failure := trial.fatal:
            groups.setdefault(failure.cause.signature, FailureGroup(failure)).trials.append(name)
    return sorted(groups.values(), key=lambda group: -len(group.trials))


def sets_apart(group: FailureGroup, trials: Runs) -> str:
    """'all 6 have batch_size=512; no finished trial does', or nothing if no such thing is true."""
    failed = [parameters(trials[name]) for name in group.trials]
    finished = [parameters(trial) for trial in trials.values() if trial.state is State.FINISHED]
    if not finished:
        return ""
    clues = _clues(failed, finished)
    if not clues:
        return ""
    who = {1: "it has", 2: "both have"}.get(len(failed), f"all {len(failed)} have")
    return f"{who} {' and '.join(clues[:MAX_CLUES])}; no finished trial does"


def parameters(trial: History) -> dict[str, Any]:
    assert isinstance(trial.spec, TrialSpec)
    return flat(trial.spec.config)


def flat(config: Metrics) -> dict[str, Any]:
    shown = flatten(config_without_keys(config))
    return {key.removeprefix("train_loop_config/"): x for key, x in shown.items()}


def _clues(failed: list[dict[str, Any]], finished: list[dict[str, Any]]) -> list[str]:
    """Those of the simplest kind that has any, since a looser one may hold by chance."""
    columns = [
        (key, [config.get(key) for config in failed], [config.get(key) for config in finished])
        for key in failed[0]
    ]
    for kind in (_one_value, _one_side, _few_values):
        if clues := [clue for column in columns if (clue := kind(*column))]:
            return clues
    return _pair(failed, finished)


def _one_value(key: str, failed: list[Any], finished: list[Any]) -> str:
    if failed.count(failed[0]) < len(failed) or failed[0] in finished:
        return ""
    # A value drawn from a range belongs to one trial alone, and so explains nothing.
    alone = len(failed) == 1 and isinstance(failed[0], float)
    if alone and len(set(map(repr, finished))) == len(finished):
        return ""
    return f"{key}={brief_value(failed[0])}"


def _one_side(key: str, failed: list[Any], finished: list[Any]) -> str:
    if not all(type(value) in (int, float) for value in failed + finished) or len(set(failed)) < 2:
        return ""
    if min(failed) > max(finished):
        return f"{key}>={brief_value(min(failed))}"
    return f"{key}<={brief_value(max(failed))}" if max(failed) < min(finished) else ""


def _few_values(key: str, failed: list[Any], finished: list[Any]) -> str:
    values = {repr(value): value for value in failed}
    recur = 1 < len(values) <= min(MAX_CLUES, len(failed) // 2)
    if not recur or any(value in finished for value in values.values()):
        return ""
    return f"{key}={' or '.join(map(brief_value, values.values()))}"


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
