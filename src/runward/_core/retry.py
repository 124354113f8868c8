"""The one retry policy: what is tried again, how soon, and how often."""

from random import Random

from msgspec.structs import replace

from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why, is_for
from runward._model.retry import Backoff, Decision, RetryPolicy, Spent, Verdict

MAX_REPEATS = 3
"""The same failure this many times, with no progress between, ends the run."""

MAX_WARNED_ENDINGS = 8
"""The same for code that ends by itself after a warning, which may be using the signal itself."""
MAX_ELASTIC_LOSSES = 20
"""The same for an elastic group's nodes, which fail or meet their time limits one by one."""
PROGRESS_S = 300.0
"""In a run that has no checkpoint, an attempt that lasts this long has made progress."""

SERVED_S = 2.0
"""The same for a worker of a map. Its tasks have limits of their own."""

LATE_START_S = 10.0
"""Workers that missed this much of their job, and a tenth of it, had no fair chance to save."""

VALIDATION_TRIES = 3


RESTART_BACKOFF = Backoff(first_s=1.0, max_s=60.0)
PLACEMENT_BACKOFF = Backoff(first_s=1.0, max_s=60.0, tries=6)
STORAGE_BACKOFF = Backoff(first_s=1.0, max_s=60.0, tries=6)

_TIME_LIMIT, _SHRUNK = Exit.OUT_OF_WALLTIME.name, "SHRUNK"


def decide(policy: RetryPolicy, spent: Spent, cause: Fault, random: Random) -> Decision:
    if cause.kind is Kind.OUTAGE:
        return Decision(Verdict.PAUSE, spent)
    if cause.is_time_limit:
        if _TIME_LIMIT in spent.since_progress:
            return Decision(Verdict.NO_PROGRESS, spent)
        marks, count = (*spent.since_progress, _TIME_LIMIT), spent.continuations + 1
        return Decision(Verdict.RESTART, replace(spent, continuations=count, since_progress=marks))
    if cause.kind is Kind.PREEMPTED:
        if spent.preemptions >= policy.max_preemptions >= 0:
            return Decision(Verdict.OUT_OF_PREEMPTIONS, spent)
        spent = replace(spent, preemptions=spent.preemptions + 1)
        if is_for(cause.message, Why.ENDED_AFTER_WARNING):
            return _restart_unless_repeated(spent, cause, MAX_WARNED_ENDINGS, random)
        return Decision(Verdict.RESTART, spent)
    if cause.exit is Exit.OUT_OF_WALLTIME and policy.max_continuations:
        if spent.continuations >= policy.max_continuations >= 0:
            return Decision(Verdict.OUT_OF_CONTINUATIONS, spent)
        return Decision(Verdict.RESTART, replace(spent, continuations=spent.continuations + 1))
    if not policy.covers(cause):
        return not_retried(spent)
    if spent.failures >= policy.max_failures >= 0:
        return Decision(Verdict.OUT_OF_FAILURES, spent)
    decision = _restart_unless_repeated(spent, cause, MAX_REPEATS, random)
    failures = spent.failures + decision.restarts
    return replace(decision, spent=replace(decision.spent, failures=failures))


def _restart_unless_repeated(spent: Spent, cause: Fault, limit: int, random: Random) -> Decision:
    earlier = spent.since_progress
    if earlier.count(cause.signature) + 1 >= limit:
        return Decision(Verdict.REPEATED, spent)
    return Decision(
        Verdict.RESTART,
        replace(spent, since_progress=(*earlier, cause.signature)),
        RESTART_BACKOFF.delay_s(len(earlier), random) if earlier else 0.0,
    )


def decide_for_workers(
    policy: RetryPolicy,
    spent: Spent,
    cause: Fault,
    random: Random,
    *,
    unsaved_s: float | None,
    is_script: bool,
    was_late: bool = False,
    may_overwrite: bool = False,
    is_elastic: bool = False,
) -> Decision:
    """`unsaved_s` is how long the attempt lasted, if the run has no checkpoint to go by.

    `may_overwrite` says that the code has run, and has not shown that it can resume. Started from
    its top, a script would write over what it has saved by itself.
    """
    is_out_of_time = cause.exit is Exit.OUT_OF_WALLTIME
    if is_script and may_overwrite and not policy.restarts_any_script and policy.covers(cause):
        return Decision(Verdict.CANNOT_RESUME, spent)
    if is_elastic and (cause.exit is Exit.NODE_FAILURE or (is_out_of_time and was_late)):
        has_progressed = (is_script or not is_out_of_time) and (unsaved_s or 0.0) >= PROGRESS_S
        return _go_on_with_survivors(spent.after_progress() if has_progressed else spent, cause)
    if is_out_of_time and was_late:
        return Decision(Verdict.RESTART, replace(spent, continuations=spent.continuations + 1))
    if unsaved_s is None or (is_out_of_time and not is_script):
        return decide(policy, spent, cause, random)
    if is_out_of_time:
        cause = replace(cause, kind=Kind.LOST)  # It may save by itself, or may never end.
    if unsaved_s >= PROGRESS_S or is_out_of_time:
        spent = spent.after_progress()
    return decide(policy, spent, cause, random)


def _go_on_with_survivors(spent: Spent, cause: Fault) -> Decision:
    if spent.since_progress.count(_SHRUNK) + 1 >= MAX_ELASTIC_LOSSES:
        return Decision(Verdict.NODES_UNSTEADY, spent)
    marks, count = (*spent.since_progress, _SHRUNK), spent.continuations + cause.is_time_limit
    return Decision(Verdict.RESTART, replace(spent, since_progress=marks, continuations=count))


def is_late(lasted_s: float, held_s: float) -> bool:
    """Whether an attempt had too little of the time for which its job held the nodes."""
    return held_s - lasted_s > max(LATE_START_S, held_s / 10)


def decide_for_job(
    policy: RetryPolicy, spent: Spent, cause: Fault, random: Random, *, ran_s: float
) -> Decision:
    return decide(policy, spent.after_progress() if ran_s >= PROGRESS_S else spent, cause, random)


def decide_for_refusal(spent: Spent, *, left_nodes_out: bool) -> Decision:
    """A job that left nodes out is sent once more, since it may be that only they would do."""
    return Decision(Verdict.RESTART, spent) if left_nodes_out else not_retried(spent)


def not_retried(spent: Spent) -> Decision:
    return Decision(Verdict.NOT_RETRIED, spent)


def validates_again(fault: Fault, tries: int) -> bool:
    is_passing = fault.kind not in (Kind.USER, Kind.REFUSED)
    return fault.kind is Kind.OUTAGE or (is_passing and tries < VALIDATION_TRIES)
