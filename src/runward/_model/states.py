"""The states of a run, and every move between them.

Training, a trial, a sweep and a batch job share this table. A machine can't make a move that isn't
listed, and the diagram in `docs/reference/lifecycle.md` is drawn from it.
"""

from enum import StrEnum


class State(StrEnum):
    INITIALIZING = "INITIALIZING"
    SCHEDULING = "SCHEDULING"
    RESCHEDULING = "RESCHEDULING"
    RUNNING = "RUNNING"
    PREEMPTING = "PREEMPTING"
    RESTARTING = "RESTARTING"
    PAUSED = "PAUSED"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    FINISHED = "FINISHED"
    ERRORED = "ERRORED"
    ABORTED = "ABORTED"


HIDDEN = frozenset({State.RESCHEDULING, State.PREEMPTING, State.SHUTTING_DOWN})
"""These leave the exported status as it was."""

TERMINAL = frozenset({State.FINISHED, State.ERRORED, State.ABORTED})

UNATTENDED = "UNATTENDED"
"""The status that readers derive when a run should be moving and no controller holds it."""

STATUSES = (*(state.value for state in State if state not in HIDDEN), UNATTENDED)

# Opening a run is no move: a new controller starts at INITIALIZING, whatever came before.
TRANSITIONS: dict[State, dict[State, str]] = {
    State.INITIALIZING: {
        State.SCHEDULING: "there is work to do",
        State.SHUTTING_DOWN: "outcome already known",
    },
    State.SCHEDULING: {
        State.RUNNING: "all workers ready",
        State.RESCHEDULING: "could not start",
        State.RESTARTING: "worker lost",
        State.PAUSED: "pause, or outage",
        State.SHUTTING_DOWN: "error or abort",
    },
    State.RESCHEDULING: {
        State.SCHEDULING: "backoff over",
        State.PAUSED: "out of tries, or pause",
        State.SHUTTING_DOWN: "abort",
    },
    State.RUNNING: {
        State.PREEMPTING: "warning signal",
        State.RESTARTING: "worker lost, or resize",
        State.SCHEDULING: "job requeued",
        State.PAUSED: "idle sweep paused, or outage",
        State.SHUTTING_DOWN: "done, error or abort",
    },
    State.PREEMPTING: {
        State.RESTARTING: "workers stopped",
        State.SCHEDULING: "job requeued",
        State.SHUTTING_DOWN: "done, error or abort",
    },
    State.RESTARTING: {
        State.SCHEDULING: "backoff over",
        State.PAUSED: "pause, or outage",
        State.SHUTTING_DOWN: "abort",
    },
    State.PAUSED: {
        State.SCHEDULING: "resume",
        State.RUNNING: "outage over",
        State.SHUTTING_DOWN: "abort",
    },
    State.SHUTTING_DOWN: {
        State.PAUSED: "outage",
        State.FINISHED: "all settled",
        State.ERRORED: "all settled",
        State.ABORTED: "all stopped",
    },
    State.FINISHED: {},
    State.ERRORED: {},
    State.ABORTED: {},
}
