"""Reading the files in which the wrapper says how its job is doing.

The outcome file gets a line for each change: the task (of an array), then `started`, `of N`,
`setup N`, `script`, `terminated`, `warned`, `preempted` or `exited STATUS`. After that come the
outputs' sizes. The starts file says, for a log that is a link to a file of the user's, how much was
in that file already.
"""

import re

from msgspec.structs import replace

from runward._core.task_queue import ranges_of
from runward._model.jobs import ArrayTasks, ScriptOutcome

_SIGNALS = ("terminated", "warned", "preempted")
_OUTCOME_LINE = re.compile(rf"\w+ (started|(of|setup|exited) \d+|script|{'|'.join(_SIGNALS)})")


def read_outcome(data: bytes) -> ScriptOutcome | None:
    """Return the worst outcome among the tasks, or None while one has started and not exited."""
    tasks, outcomes, size = _events_by_task(data), [], 0
    for task, events in tasks.items():
        size = max([size, *(int(words[1]) for words in events if words[0] == "of")])
        terminated, warned, preempted = ([signal] in events for signal in _SIGNALS)
        match [words for words in events if words[0] not in (*_SIGNALS, "of")]:
            case [*_, ["setup", line], ["exited", status]]:
                outcome = ScriptOutcome(int(status), int(line), terminated, warned, preempted)
            case [*_, ["exited", status]]:
                outcome = ScriptOutcome(int(status), None, terminated, warned, preempted)
            case _:
                return None
        outcomes.append(replace(outcome, task=task) if size and outcome.exit_status else outcome)
    if not outcomes:
        return None
    worst = max(outcomes, key=lambda o: (o.terminated, o.exit_status, o.preempted, o.warned))
    return replace(worst, unstarted=max(0, size - len(tasks)))


def read_array(data: bytes) -> ArrayTasks | None:
    """None if the job is no array of Slurm's."""
    if b" of " not in data:
        return None
    by_status: dict[int | None, list[int]] = {}
    for task, events in _events_by_task(data).items():
        has_exited = events[-1][0] == "exited" and not any([x] in events for x in _SIGNALS)
        if task.isdecimal():
            by_status.setdefault(int(events[-1][1]) if has_exited else None, []).append(int(task))
    found = {status: ranges_of(sorted(tasks)) for status, tasks in by_status.items()}
    failed = {status: tasks for status, tasks in found.items() if status}
    return ArrayTasks(found.get(0, ()), failed, found.get(None, ()))


def _events_by_task(data: bytes) -> dict[str, list[list[str]]]:
    tasks: dict[str, list[list[str]]] = {}
    for line in data.decode(errors="replace").split("\n")[:-1]:
        if _OUTCOME_LINE.fullmatch(line):  # NFS mangles what two nodes append at once.
            task, *words = line.split(" ")
            tasks[task] = [words] if words == ["started"] else [*tasks.get(task, []), words]
    return tasks


def was_terminated(data: bytes) -> bool:
    """Whether the job's present life has had SIGTERM, even if its script has yet to exit."""
    return b" terminated\n" in data.rpartition(b" started\n")[2]


def read_starts(data: bytes) -> dict[str, int]:
    """Return the offset at which this attempt's output begins, for each stream."""
    return {s.decode(): int(at) for s, at in re.findall(rb"(out|err) (\d+)\n", data)}
