"""Which of the user's own tracker runs a restart continues, and what status each is left with."""

import re
from collections.abc import Iterator, Sequence

from runward._core.history import History
from runward._model.states import State
from runward._model.trackers import OwnRun
from runward._values.fingerprint import digest

_INCIDENTAL = re.compile(r"[0-9a-f]{6,}(\.\d+)?|\d\d:\d\d|(?<![\d.])(?!0\.)\d([-_:.T ]?\d){4,}")
"""The parts of a name that may be a time, a job's id or a random one: not `50` or `0.001`."""


def scope_of(where: Sequence[object], name: str | None) -> str:
    """Runs with different scopes are never taken for one another."""
    return digest(repr([*where, _INCIDENTAL.sub("", str(name))]))


def to_continue(
    runs: Sequence[OwnRun], attempt: int, scope: str, label: str, *, starts_over: bool
) -> OwnRun | None:
    """Return the earlier run that the code is asking for again, or None for a new one.

    Code that opens several runs may repeat those that it had finished, or skip them, and a name may
    have the time in it. Where that leaves a doubt, a new run is better than two mixed in one.
    """
    left = [each for each in runs if each.scope == scope and each.attempt < attempt]
    alike = [each for each in left if each.label == label]
    if alike and starts_over:
        return alike[0]
    if len(alike) == 1 and (label or alike[0].is_complete or not alike[0].verdict):
        return alike[0]
    is_cut_short = left and (
        left[0].verdict is None or [x.verdict for x in left] == [State.ERRORED]
    )
    return left[0] if is_cut_short else None


def resting_status(run: History, root: History) -> State | None:
    """The status of a run that has no workers, and is not about to get any."""
    if run.is_terminal:
        return run.state
    is_next = run.is_between_turns and root.state is not State.PAUSED
    return State.PAUSED if run.state is State.PAUSED and not (run.open_attempt or is_next) else None


def corrections(runs: Sequence[OwnRun], status: State) -> Iterator[tuple[OwnRun, State]]:
    """One rank's runs that show a wrong status, with the right one, given the whole run's."""
    last = max((each.attempt for each in runs), default=0)
    for each in runs:
        is_settled = each.is_complete or each.run.status is State.ERRORED
        superseded = each.run.status if is_settled else State.ABORTED
        due = each.verdict or (status if each.attempt == last else superseded)
        if each.run.place and each.run.status is not due:
            yield each, due
