"""A failure in words: the cause, what was decided about it, and what to do next."""

import os
import re
import sys
from textwrap import indent

from runward._core.pool.faults import would_recur
from runward._core.retry import MAX_ELASTIC_LOSSES, MAX_REPEATS, MAX_WARNED_ENDINGS
from runward._model.exit_codes import Exit
from runward._model.faults import (
    CRASHES,
    Failure,
    Fault,
    Kind,
    alike,
    ranks_of,
    summary_of,
)
from runward._model.retry import Decision, RetryPolicy, Verdict
from runward._model.spec import JobSpec, TrainSpec
from runward._present import job_failures
from runward._present.reasons import say
from runward._values.words import counted, duration, name_ranks

MAX_CULPRITS = 3
_MISSING = re.compile(r"NotFound|No such file|not found|not exist|MissingConfig", re.IGNORECASE)
_SLIPS = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError", "AttributeError")
"""Nobody wants to be told how to retry these."""


def prints_errors() -> bool:
    return os.environ.get("RUNWARD_PRINT_ERRORS") != "0"


def cause(failure: Failure) -> str:
    """Each distinct root cause with its evidence, and the echoes in one line."""
    groups = alike(failure.faults)
    parts = [told(group) for group in groups[:MAX_CULPRITS]]
    if rest := [fault for group in groups[MAX_CULPRITS:] for fault in group]:
        parts.append(f"{name_ranks(ranks_of(rest))} failed in other ways")
    if failure.echoes:
        parts.append(f"{name_ranks(ranks_of(failure.echoes))} then lost the connection")
    return "\n".join(parts)


def told(group: list[Fault], subject: str = "") -> str:
    fault = group[0]
    full = os.environ.get("RUNWARD_FULL_TRACEBACKS") == "1"
    if fault.exception:  # The traceback ends with the exception, so it isn't named twice.
        who = name_ranks(ranks_of(group)) if fault.ranks else "your code"
        who = "the worker" if fault.of_worker else who
        title = f"{subject or who} raised:"
        if fault.exit is Exit.SETUP_FAILED:
            title = f"runward could not set {subject or who} up:"
    else:
        title = f"{subject} {_uncut_headline(group)}".strip()
    return "\n".join([title, *_evidence(fault, full=full, alone=len(ranks_of(group)) < 2)])


def in_full(failure: Failure) -> str:
    """Every rank's whole trace, for `error.txt`."""
    return "\n\n".join(
        "\n".join([_uncut_headline([fault]), *_evidence(fault, full=True)])
        for fault in (*failure.faults, *failure.echoes)
    )


def _uncut_headline(group: list[Fault]) -> str:
    """With no traceback to end on it, a long message has no other place."""
    return say(summary_of(group), **({} if group[0].exception else {"limit": sys.maxsize}))


def _evidence(fault: Fault, *, full: bool, alone: bool = True) -> list[str]:
    trace = (full and fault.full_traceback) or fault.traceback
    whose = "Its" if alone else f"Rank {fault.ranks[0]}'s"
    output = f"{whose} last output:\n{indent(fault.output, '  | ', lambda _: True)}"
    return [part for part in (trace, output if fault.output else "") if part]


def decided(
    decision: Decision, fault: Fault, spec: TrainSpec | JobSpec, *, is_paused: bool = False
) -> str:
    policy, spent = spec.retry, decision.spent
    is_job = isinstance(spec, JobSpec)
    script = isinstance(spec, TrainSpec) and spec.is_script
    has_no_rules = isinstance(spec, TrainSpec) and (spec.starter == "hydra" or spec.tasks)
    is_elastic = isinstance(spec, TrainSpec) and spec.resources.fewest
    match decision.verdict:
        case Verdict.RESTART if fault.kind is Kind.REFUSED:
            return "Submitting it again, with no nodes left out."
        case Verdict.RESTART if is_elastic and fault.exit is Exit.NODE_FAILURE:
            return "Going on with the nodes that are left."
        case Verdict.NODES_UNSTEADY:
            return (
                f"Stopped: {MAX_ELASTIC_LOSSES} times, nodes were lost or ran out of time with no "
                "progress between."
            )
        case Verdict.RESTART:
            if fault.is_time_limit:
                return f"Going on in the next allocation ({_budget(decision, fault, policy)})."
            when = f"in {duration(decision.delay_s)}" if decision.delay_s else "now"
            when = "on other nodes" if decision.moves else when
            when = "once it is resumed" if is_paused else when
            verb = "Submitting it again" if is_job else "Restarting"
            return f"{verb} {when} ({_budget(decision, fault, policy)})."
        case Verdict.REPEATED if fault.kind is Kind.PREEMPTED:
            return (
                f"Stopped: it ended after a warning {MAX_WARNED_ENDINGS} times with no progress "
                "between. If the code sends that signal itself, have it use another."
            )
        case Verdict.REPEATED:
            return f"Stopped: it failed this way {MAX_REPEATS} times with no progress between."
        case Verdict.OUT_OF_FAILURES:
            flag = "--max-failures" if is_job else "--max-restarts" if script else ""
            if policy.max_failures == 0:
                return f"Not restarted: {flag or 'max_failures'} is 0."
            setting = flag or "FailureConfig(max_failures=...)"
            return f"Stopped after {counted(spent.failures, 'restart')}, all that {setting} allows."
        case Verdict.OUT_OF_PREEMPTIONS:
            restarts = counted(spent.preemptions, "restart")
            return f"Stopped after {restarts}, all that max_preemption_failures allows."
        case Verdict.OUT_OF_CONTINUATIONS:
            restarts = counted(spent.continuations, "continuation")
            return f"Stopped after {restarts}, all that --max-continuations allows."
        case Verdict.NO_PROGRESS:
            return "Stopped: it reached the time limit twice with no checkpoint between."
        case Verdict.CANNOT_RESUME:
            return (
                "Not restarted: the script has not shown that it can resume, and from its top it "
                "might overwrite what it has saved."
            )
        case Verdict.PAUSE:
            return "Nothing is given up: the run waits for the storage to be fixed."
        case Verdict.NOT_RETRIED if fault.exit is Exit.STORAGE_UNUSABLE:
            return f"Not retried: the answer would be the same. {remedy(fault)}."
        case Verdict.NOT_RETRIED if fault.exit is Exit.SETUP_FAILED and fault.exception:
            return "Not retried: it would fail again. Your code had not started."
        case Verdict.NOT_RETRIED if is_job or would_recur(fault):
            return job_failures.why_not_retried(fault)
        case Verdict.NOT_RETRIED if fault.exit is Exit.METRIC_MISSING:
            return f"Not retried: it would have no score again. {remedy(fault)}."
        case Verdict.NOT_RETRIED if fault.exit is Exit.STORAGE_FULL:
            return f"Not retried: the disk is full. {remedy(fault)}, then resume the run."
        case Verdict.NOT_RETRIED if _may_have_stayed_behind(fault, spec):
            return (
                "Not retried: it would fail again. The run is in a copy of the project, without "
                "what git ignores, hidden folders, secrets, large data and other runs' outputs. To "
                "send such a file, name it with --input, or in the cluster's `inputs`."
            )
        case Verdict.NOT_RETRIED:
            way = "--max-restarts N" if script else "" if has_no_rules else _opt_in(fault)
            return job_failures.would_fail_again("" if fault.exception in _SLIPS else way)


def _may_have_stayed_behind(fault: Fault, spec: TrainSpec | JobSpec) -> bool:
    said = f"{fault.exception} {say(fault.message)} {fault.output}"
    return isinstance(spec, TrainSpec) and spec.origin.is_copy and bool(_MISSING.search(said))


def _budget(decision: Decision, fault: Fault, policy: RetryPolicy) -> str:
    if fault.is_time_limit and decision.spent.continuations:
        word, used, limit = "continuation", decision.spent.continuations, -1
    elif fault.is_time_limit:
        word, used, limit = "restart", decision.spent.failures, policy.max_failures
    elif fault.kind is Kind.PREEMPTED:
        word, used, limit = "preemption", decision.spent.preemptions, policy.max_preemptions
    elif fault.exit is Exit.OUT_OF_WALLTIME:
        word, used, limit = "continuation", decision.spent.continuations, policy.max_continuations
    else:
        word, used, limit = "restart", decision.spent.failures, policy.max_failures
    return f"{word} {used}" + (f" of {limit}" if limit >= 0 else "")


def _opt_in(fault: Fault) -> str:
    ours = fault.exception.startswith(("runward.", "bdb."))
    what = fault.exception or ("MemoryError" if fault.signal else fault.exit_code)
    return f"FailureConfig(retry_on=[{what}])" if what and fault.ranks and not ours else ""


def remedy(fault: Fault) -> str:
    """What a person should do before trying again."""
    match fault.exit:
        case Exit.OUT_OF_MEMORY:
            return "Use less memory (a smaller batch, fewer workers) or get more"
        case Exit.STORAGE_FULL:
            return "Free some space (num_to_keep saves some in new runs)"
        case Exit.STORAGE_UNUSABLE:
            return "Check the URL, and the endpoint and keys in the workers' environment"
        case Exit.OUT_OF_WALLTIME:
            return "Report checkpoints more often, or give the Cluster a longer time_limit"
        case Exit.METRIC_MISSING:
            return "Name a metric that the script gives, or find it with --metric-regex"
        case Exit.CANCELLED:
            return "Find out who cancelled the job"
        case Exit.SETUP_FAILED if fault.exception:
            return "Check the run's settings, and the libraries where the workers run"
        case Exit.SETUP_FAILED | Exit.LAUNCH_FAILED:
            return "Fix the backend's settings, or what is installed on its nodes"
        case _ if fault.kind is Kind.REFUSED:
            return "Fix the request, in the backend's settings or the resources asked for"
        case Exit.WORKER_HUNG:
            return "See why the odd rank out is stuck, or allow a longer hang timeout"
        case Exit.WORKER_LOST if fault.is_hardware and fault.node:
            return f"Have {fault.node}'s GPUs checked, or keep the run off it"
        case Exit.WORKER_LOST if fault.signal in CRASHES:
            return "Look for the bug in the native code called there"
        case Exit.WORKER_LOST | Exit.PREEMPTED | Exit.NODE_FAILURE:
            return "Check the machine, and what else may be killing processes on it"
        case _:
            return "Fix the code"
