"""The sentence for each `Reason`.

A template names the reason's facts, and its `cause`. What follows a colon says how the value is
spelled: one of `_SPELLINGS`, or else a noun to count it with.
"""

from collections.abc import Callable, Iterable, Sequence
from string import Formatter
from typing import Any

from runward._core.job_steps import Verb
from runward._model.exit_codes import ExitCode, Outcome
from runward._model.faults import Failure, Fault
from runward._model.reasons import Text, Why
from runward._values.arguments import closest
from runward._values.metrics import kinds
from runward._values.words import counted, duration, name_ranks, one_line

_RULE = "Every rank must call report() and the collectives equally often, in the same order."
_DIFFER = "the ranks disagree on the number of reports: {counts:reports}"
_CALLED = "{op} was called by {ranks:ranks}"
_ENDED = "{finished} of {count:trial} finished"


def _fault(
    cause: str,
    exception: str,
    in_setup: bool,
    ranks: Iterable[int] = (),
    of_worker: bool = False,
    limit: int = 200,
) -> str:
    text, ranks = one_line(cause, limit), list(ranks)
    if exception:
        how = "could not be set up by runward:" if in_setup else "raised"
        text = f"{how} {exception}: {text}" if text else f"{how} {exception}"
    if len(ranks) > 1 and text.startswith("was "):
        text = "were " + text.removeprefix("was ")
    if of_worker:
        return f"the worker {text}"
    return f"{name_ranks(ranks)} {text}" if ranks else text


def _bad_node(cause: str, node: str, is_hardware: bool, moves: bool) -> str:
    what = "has a hardware fault" if is_hardware else "has lost workers twice"
    return f"node {node} {what}" + ", so the run is moving off it" * moves


def _not_rescued(cause: str, step: int, saved: int, late: bool) -> str:
    why = "its rescue ran out of time" if late else "no worker still held all of it"
    return f"the state after step {step} is lost, as {why}. Training goes back to step {saved}"


def _metric_missing(cause: str, metric: str, names: list[str], is_printed: bool) -> str:
    did, close = "printed" if is_printed else "reported", closest(metric, names)
    listed = ", ".join(dict.fromkeys([close, *names] if close else names))
    return f"never {did} {metric!r}. It {did} " + (
        f"these: {listed}" if names else "no named number"
    )


def _job_status(cause: str, id: str, phase: str | None, nodes: list[str]) -> str:
    where = f" on {one_line(', '.join(nodes), 60)}" if nodes and phase != "waiting" else ""
    why = f" ({cause})" if cause else ""
    return f"job {id} is {phase}{where}{why}" if phase else f"submitted job {id}"


def _tasks_ended(cause: str, done: int, failed: int) -> str:
    return f"{counted(done, 'task')} done" + f", {failed:,} failed" * bool(failed)


def _awaits_runs(cause: str, runs: dict[str, str], jobs: list[str]) -> str:
    return "waiting for " + ", ".join(f"{name} ({status})" for name, status in runs.items())


def _task_exited(cause: str, task: str, status: int, failed: Sequence[list[int]] = ()) -> str:
    if sum(stop - start for start, stop in failed) < 2:
        return f"task {task} of the array exited with status {status}"
    return f"tasks {spans(failed)} of the array failed; task {task} exited with status {status}"


def spans(ranges: Iterable[Sequence[int]]) -> str:
    """'0-3, 7'."""
    return one_line(", ".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in ranges), 300)


def _other_kind(kind: str, wanted: str, path: object, **_: object) -> str:
    what = {"sweep": "a sweep", "job": "a batch job", "map": "a map"}.get(kind, "a training run")
    where = " in the Tuner's own run_config" if wanted == "sweep" else ""
    return f"{path} exists and is {what}: choose another name{where}"


SENTENCES: dict[Why, str | Callable[..., str]] = {
    Why.FAULT: _fault,
    Why.ABORT_REQUESTED: "aborted on request",
    Why.PAUSE_REQUESTED: "paused on request",
    Why.INTERRUPTED: "interrupted by Ctrl-C",
    Why.CALLER_LEFT: "the caller gave up",
    Why.CONTROLLER_SIGNALLED: "the controller got {signal}",
    Why.AWAITS_RUNS: _awaits_runs,
    Why.AWAITED_RUN_ENDED: "it waits for {name}, which is {status}: {cause}",
    Why.AWAITED_RUN_GONE: "it waits for {name}, which can't be read: {cause}",
    Why.START_NOT_TAKEN: "it can't start from {asked}: {cause}",
    Why.NAME_OF_OTHER_KIND: _other_kind,
    Why.JOB_FINISHED_BEFORE: "the job {name} has already ended {state}. It won't be run twice, "
    "even by `runward resume {handle}`. A new job needs a new name",
    Why.JOB_ENDED_BEFORE: "the job {name} has already ended {state}. `runward resume {handle}` "
    "submits it again as it was. A new job needs a new name",
    Why.BACKEND_IN_USE: "{name} may still have a batch job. Before changing its backend, end that "
    "with: runward abort {handle}",
    Why.ITEMS_IN_USE: "{name} may still have a batch job, which works on other items. First end "
    "that, which keeps what is done: runward abort {handle}",
    Why.CHECKPOINTS_IN_FOLDER: "{name} keeps its checkpoints in {path}: choose another name",
    Why.CHECKPOINTS_AT_URL: "{name} keeps its checkpoints in {url}: choose another name",
    Why.ALL_RETURNED: "all workers returned",
    Why.STOPPED_EARLY: "stopped early: {cause}",
    Why.REACHED_LIMIT: "complete: {cause}",
    Why.AWAITS_TURN: "paused by the scheduler, until its next turn",
    Why.NOT_CLONED: "{donor}'s {checkpoint} is gone, so this trial goes on as it was",
    Why.PAUSED_UNSAVED: "the scheduler pauses trials that have no checkpoint, so each turn starts "
    "from the top. Save checkpoints, or use ASHA, which pauses none",
    Why.NEVER_STARTED: "never started: {cause}",
    Why.START_DELAYED: "{cause}; trying again in {delay_s:time}",
    Why.START_GIVEN_UP: "could not start in {tries} tries: {cause}",
    Why.GONE_FROM_FOLDER: "{checkpoint} is gone from the run's folder",
    Why.BAD_NODE: _bad_node,
    Why.ABSENT_FROM_COLLECTIVE: "did not join the collective in which the other ranks timed out",
    Why.GONE_FROM_STORAGE: "{checkpoint} is gone from the run's storage",
    Why.CHECKPOINT_UNREAD: "attempt {attempt} did not call get_checkpoint(), so it has not "
    "continued from {checkpoint}, which is kept",
    Why.START_UNREAD: "the code did not call get_checkpoint(), so it has not started from {start}",
    Why.CHECKPOINTS_UNSCORED: "no checkpoint has a number for {metric!r}, so the newest are kept; "
    "the last has {last:metrics}",
    Why.STORAGE_DELAYED: "{cause}; trying again",
    Why.DEBRIS_LEFT: "files that are no longer needed may be left at {cause}",
    Why.WORKING_IN_JOB: "in its batch job",
    Why.NO_WORKERS_KNOWN: "no workers are known to run",
    Why.VALIDATIONS_FAILED: "{cause}, but {count:validation} failed",
    Why.VALIDATION_NOT_CONFIGURED: "can't run: the run has no validation_config now",
    Why.VALIDATION_REFUSED: "could not run: {cause}",
    Why.VALIDATION_CUT_SHORT: "was cut short: {cause}",
    Why.VALIDATION_NOT_STARTED: "could not start: {cause}",
    Why.VALIDATION_TIMED_OUT: "timed out after {timeout_s:time}",
    Why.VALIDATION_OUT_OF_TIME: "was stopped, as the job reached its time limit",
    Why.GPU_IDLE: "GPU {gpu} on {node} has been idle for {waited_s:time}. Is the model on it?",
    Why.SLOW_DATA: "rank {rank} is {ratio} times slower than the others: it waits for its data",
    Why.SLOW_COMPUTE: "rank {rank} is {ratio} times slower than the others: its compute is slow",
    Why.SILENT: "no report for {waited_s:time}: {cause}",
    Why.HUNG: "the workers hung, with no report for {waited_s:time}",
    Why.PREEMPTED: "was preempted ({cause})",
    Why.ENDED_AFTER_WARNING: "ended after a warning ({cause})",
    Why.TIME_LIMIT_WARNING: "the time limit's warning",
    Why.TIME_LIMIT_REACHED: "the job reached its time limit",
    Why.REPORTS_UNEVEN: "{counts:reports}, and those behind have made none for {waited_s:time}. "
    "Every rank must call report() equally often.",
    Why.REPORTS_DIFFER: f"{_DIFFER}. {_RULE}",
    Why.REPORTS_DIFFER_AT_COLLECTIVE: f"{_DIFFER}, and {{ranks:ranks}} went on to {{op}}. {_RULE}",
    Why.COLLECTIVES_DIFFER: f"{_CALLED}, but {{other}} by rank {{rank}}. {_RULE}",
    Why.RETURNED_BEFORE_COLLECTIVE: f"{_CALLED}, but {{returned:ranks}} returned. {_RULE}",
    Why.NOTHING_TO_VALIDATE: "report {report} asks for validation, but no rank gave a checkpoint",
    Why.SHARD_COUNTS_DIFFER: "the shards of report {report} don't match: {counts:checkpoints}. "
    + _RULE,
    Why.SHARD_PLACES_DIFFER: "the shards of report {report} can't be merged: with NO_UPLOAD, all "
    "ranks must give the same folder, or folders inside the run",
    Why.LOOP_LEFT_UNEVENLY: "only {ranks:ranks} left State's loop at step {step}. Every rank must "
    "leave it at the same step: decide on a value that all have, as from all_gather()",
    Why.NOT_RESCUED: _not_rescued,
    Why.METRIC_MISSING: _metric_missing,
    Why.SHARD_RANKS_CHANGED: "this checkpoint has files from {now:ranks}, but the last had them "
    "from {before:ranks}. If that isn't meant, some rank has made an extra report().",
    Why.RESIZED_ON_REQUEST: "from {before:worker} to {after}, on request",
    Why.RESIZED_FOR_NODES: "from {before:worker} to {after}, as nodes have joined",
    Why.RESIZED_FOR_STRAGGLER: "from {before:worker} to {after}, as it is faster without {node}",
    Why.RESIZE_WAITS: "the group keeps its size, and no further nodes, until the code makes a "
    "State or calls get_checkpoint(). Till then, a restart would begin from its top",
    Why.AT_BREAKPOINT: "rank {rank} has stopped at a breakpoint, which counts as no hang",
    Why.TOO_FEW_JOINED: "fewer than {fewest:worker} had nodes after {waited_s:time}",
    Why.TOO_FEW_LEFT: "the job has lost nodes, and those left can't hold the fewest workers",
    Why.NOT_GROWN: "further nodes could not be had, and will be asked for again: {cause}",
    Why.NO_OTHER_NODE: "the queue has too few other nodes that would do",
    Why.LOST_WITH_NODE: "was lost with the node {node}",
    Why.HOME_UNREACHABLE: "they can't reach the group's lead agent on {host}: {cause}",
    Why.JOB_STATUS: _job_status,
    Why.JOB_EXITED: "the job exited with status {status}",
    Why.TASK_EXITED: _task_exited,
    Why.TASKS_NEVER_RAN: "{count:task} of the array never ran",
    Why.JOB_TERMINATED: "the job got SIGTERM, and the scheduler doesn't say why",
    Why.JOB_STOPPED_AT_WARNING: "the job stopped at the warning of its time limit",
    Why.JOB_STOPPED_AT_PREEMPTION: "the job stopped at the warning of its preemption",
    Why.JOB_CANCELLED_IN_QUEUE: "{cause} before it had started",
    Why.JOB_VANISHED: "it is not in the queue, and has left no outcome. If it is lost, abort it",
    Why.SETUP_FAILED: "the set-up line {line!r} failed with status {status}",
    Why.OUTPUTS_AWAITED: "waiting for the filesystem to show {names:list}",
    Why.OUTPUTS_SHORT: "less can be read of {names:list} than the job wrote",
    Why.NO_JOB_TO_SPARE: "the workers wait for it, their nodes can't hold it, and max_jobs allows "
    "no other job",
    Why.OUTPUTS_MISSING: "the job left no {names:list}",
    Why.QUEUE_FULL: "waiting for room in the queue: {cause}",
    Why.NO_SUBMITS: "compute nodes can't submit jobs here ({cause}), so work that needs a new job "
    "waits for a controller on a login node, which `runward resume` starts",
    Why.NO_FOLLOW_UP: "a follow-up job was not accepted ({cause}). Until one is, the run needs "
    "`runward resume` if all of its nodes fail",
    Why.NO_COMMANDS: "they lack the scheduler's commands",
    Why.TAKEOVERS_FRUITLESS: "controllers in jobs have taken the run over {count} times with no "
    "progress between, so no more will. See controller.log",
    Why.STEP_FAILED: "could not {verb:step}: {cause}",
    Why.STEP_DELAYED: "{cause} (try {tried} of {tries}, the next in {delay_s:time})",
    Why.JOB_SETTING_UP: "job {id} is setting up",
    Why.JOB_ENDING: "job {id} is ending",
    Why.JOB_NOT_NEEDED: "it is no longer needed",
    Why.JOB_STEP_EXITED: "their job step exited with status {status}",
    Why.AGENTS_NEVER_RAN: "the job exited with status 0 and never started its agents: "
    "see 'launcher' and 'python'",
    Why.AGENTS_NOT_STARTED: "the agents could not start: {cause}",
    Why.AGENTS_EVICTED: "the job's agents were told to leave",
    Why.AGENTS_LOST: "the agents were lost: {cause}",
    Why.TOO_LARGE: "{workers:worker} with {needed:GPU} in all can't be placed in this allocation, "
    "which has {gpus:GPU} on {nodes:node}",
    Why.ONE_NODE_ONLY: "only Slurm can give a group {nodes} nodes: put all its workers on one",
    Why.TASKS_ENDED: _tasks_ended,
    Why.TASKS_FAILED_ALIKE: "the first {count:task} all failed alike, so the rest were not run",
    Why.TASK_TIMED_OUT: "was stopped after {timeout_s:time}, its time limit",
    Why.TASK_ENDS_WORKERS: "was lost with {count:worker}. The last time: {cause}",
    Why.TASK_OUTLASTS_JOBS: "has outlasted the time limit of {count:job}",
    Why.NO_TASKS_LEFT: "no task is left for it",
    Why.NO_MORE_WORK: "the searcher has no more to try",
    Why.TIME_BUDGET_SPENT: "the time budget of {budget_s:time} is spent",
    Why.FAIL_FAST: "{child} failed, and fail_fast is set",
    Why.ALL_FAILED_ALIKE: "the first {count:trial} all failed alike",
    Why.PARENT_FAILED: "the run that it is a part of failed",
    Why.NO_TURN_GIVEN: "the scheduler has paused {count:trial}, and chooses none to go on",
    Why.CHILDREN_ENDED: _ENDED,
    Why.CHILDREN_ENDED_EARLY: _ENDED + "; {cause}",
    Why.CHILDREN_FOUND_DISK_FULL: "{cause}; {count} found the disk full",
}
_STEPS = {
    Verb.UPLOAD: "upload the job",
    Verb.FIND: "look for the job",
    Verb.SUBMIT: "submit the job",
    Verb.POLL: "ask about the job",
    Verb.EXAMINE: "learn how the job ended",
    Verb.CANCEL: "cancel the job",
    Verb.LOOK: "look for the outputs",
    Verb.RETRIEVE: "retrieve the outputs",
    Verb.PROBE: "reach the scheduler",
}


def _by_count(counts: Iterable[list[int]], noun: str) -> str:
    """'rank 0 made 3 reports, ranks 1-3 made 2 reports'."""
    ranks: dict[int, list[int]] = {}
    for rank, count in counts:
        ranks.setdefault(count, []).append(rank)
    return ", ".join(f"{name_ranks(ranks[n])} made {counted(n, noun)}" for n in ranks)


_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "": str,
    "time": duration,
    "ranks": name_ranks,
    "list": ", ".join,
    "step": _STEPS.__getitem__,
    "metrics": lambda metrics: kinds(metrics) or "none",
    "reports": lambda counts: _by_count(counts, "report"),
    "checkpoints": lambda counts: _by_count(counts, "checkpoint"),
}


class _Speller(Formatter):
    """Fills a reason's facts into its sentence."""

    def format_field(self, value: Any, format_spec: str) -> str:
        spell = _SPELLINGS.get(format_spec)
        return spell(value) if spell else counted(value, format_spec)


def say(text: Text, **options: Any) -> str:
    if isinstance(text, str):
        return text
    sentence, facts = SENTENCES[text.why], {"cause": say(text.cause), **text.facts, **options}
    return sentence(**facts) if callable(sentence) else _Speller().format(sentence, **facts)


def headline(failure: Fault | Failure) -> str:
    """One line: 'ranks 0-3 raised ValueError: bad shape'. A single fault's has no ranks."""
    return say(failure.summary)


def exit_code_of(outcome: Outcome | None) -> ExitCode | None:
    return ExitCode(outcome.status, outcome.name, say(outcome.message)) if outcome else None
