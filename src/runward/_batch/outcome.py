"""Reading the files in which the wrapper says how its job is doing.

The outcome file gets a line for each change: the task (of an array), then `started`, `of N`,
`setup N`, `script`, `terminated`, `warned`, `preempted` or `exited STATUS`. After that come the
outputs' sizes. The starts file says, for a log that is a link to a file of the user's, how much was
in that file already.
"""

import re

from msgspec.structs import replace

from runward._model.jobs import ScriptOutcome

_SIGNALS = ("terminated", "warned", "preempted")
_OUTCOME_LINE = re.compile(rf"\w+ (started|(of|setup|exited) \d+|script|{'|'.join(_SIGNALS)})")


def read_outcome(data: bytes) -> ScriptOutcome | None:
    """Return the worst outcome among the tasks, or None while one has started and not exited."""
    tasks: dict[str, list[list[str]]] = {}
    for line in data.decode(errors="replace").split("\n")[:-1]:
        if not _OUTCOME_LINE.fullmatch(line):  # NFS mangles what two nodes append at once.
            continue
        task, *words = line.split(" ")
        tasks[task] = [words] if words == ["started"] else [*tasks.get(task, []), words]
    outcomes, size = [], 0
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


def was_terminated(data: bytes) -> bool:
    """Whether the job's present life has had SIGTERM, even if its script has yet to exit."""
    return b" terminated\n" in data.rpartition(b" started\n")[2]


def read_starts(data: bytes) -> dict[str, int]:
    """Return the offset at which this attempt's output begins, for each stream."""
    return {s.decode(): int(at) for s, at in re.findall(rb"(out|err) (\d+)\n", data)}
