"""The script that is submitted. It claims the attempt, runs the user's, and writes the outcome.

The user's script stays a file of its own, so that it runs as written, under its own `#!`.

The outcome file gets a line for each change: the task (of an array), then `started`, `setup N`,
`script`, `terminated` or `exited STATUS`.
"""

import os
import re
from shlex import quote
from typing import Any

from runward._core.job.status import Outcome, Submission
from runward._core.spec import JobSpec
from runward.schedulers import Request, Scheduler

SCRIPT = "script"
WORK = "work"

_BODY = """
job=$PWD attempt=$PWD/{stem}
id=${{SLURM_ARRAY_JOB_ID:-${variable}}}
task=${{SLURM_ARRAY_TASK_ID:-${{PBS_ARRAY_INDEX:-${{SGE_TASK_ID:-${{LSB_JOBINDEX:-0}}}}}}}}
tell() {{ echo "$task $*" >>"$attempt.outcome"; }}

# If a reply was lost, this attempt may have been submitted twice. Only one job may run it.
case $id in *\\[*\\]*) id=${{id%%\\[*}}[]${{id#*\\]}} ;; esac
draft=$attempt.claim.$(uname -n).$$
(umask go-w; echo "$id" >"$draft") || exit 1
if ln "$draft" "$attempt.claim" 2>/dev/null; then first=yes; else first=; fi
rm -f "$draft"
owner=$(cat "$attempt.claim") || exit 1
if [ "$owner" != "$id" ]; then
    echo "runward: job $id is leaving, as this attempt belongs to $owner"
    exit 0
fi
tell started

redirect() {{
    mkdir -p -- "$(dirname -- "$1")" || exit
    case $1 in /*) file=$1 ;; *) file=$PWD/$1 ;; esac
    [ -z "$first" ] || {{ : >"$file" && ln -sf -- "$file" "$attempt.$2"; }} || exit
}}
(
    exec >>"$attempt.out" 2>&1
    cd -- {base} || exit
    for variable in SLURM_SUBMIT_DIR PBS_O_WORKDIR SGE_O_WORKDIR LS_SUBCWD; do
        eval "[ -z \\"\\${{$variable-}}\\" ] || export $variable=\\"\\$PWD\\""
    done
    export RUNWARD_ATTEMPT={number}
    readonly runward_job="$job" runward_task="$task" runward_outcome="$attempt.outcome"
{lines}
) &
child=$!

trap 'tell terminated; woken=yes; kill -TERM $child 2>/dev/null' TERM
for signal in HUP USR1 USR2 XCPU; do
    trap "woken=yes; kill -$signal $child 2>/dev/null" $signal
done
woken=yes
while [ -n "$woken" ]; do
    woken=
    wait $child
    status=$?
done
tell exited $status
exit $status
"""

_PLACEHOLDER = re.compile(r"(%\d*[%AaIJjNux]|\$(?:JOB_ID|JOB_NAME|TASK_ID|USER|HOME|HOSTNAME)\b)")
_MEANINGS = {
    "%": "%",
    **dict.fromkeys(("A", "J", "JOB_ID"), '"$id"'),
    "j": '"${SLURM_JOB_ID:-$id}"',
    **dict.fromkeys(("a", "I", "TASK_ID"), '"$task"'),
    **dict.fromkeys(("N", "HOSTNAME"), '"$(uname -n | cut -d. -f1)"'),
    **dict.fromkeys(("u", "USER"), '"$(id -un)"'),
    "HOME": '"$HOME"',
}


def stem(job: Submission) -> str:
    """What the names of an attempt's files start with."""
    return f"attempt-{job.attempt}"


def header(scheduler: Scheduler, spec: JobSpec, job: Submission) -> str:
    settings: dict[str, Any] = dict(spec.settings)
    request = Request(
        **settings,
        name=spec.name,
        token=job.token,
        stdout=f"{stem(job)}.log",
        stderr=f"{stem(job)}.log",
        workdir=".",
        shell="/bin/bash",
        avoid_nodes=job.avoid,
        directives=spec.directives,
    )
    return scheduler.header(request, os.fsdecode(spec.script or b""))


def write(scheduler: Scheduler, spec: JobSpec, job: Submission) -> str:
    own = own_request(scheduler, spec)
    lines = [f"cd -- {_text(own.workdir)} || exit"] if own.workdir not in (None, ".") else []
    name = own.name or spec.name
    if own.stdout:
        lines.append(f'redirect {_path(own.stdout, name)} out; exec >>"$file" 2>&1')
    if own.stderr not in (None, own.stdout):
        lines.append(f'redirect {_path(own.stderr or "", name)} err; exec 2>>"$file"')
    # Set-up lines may use any name, so from here on only the read-only ones are relied on.
    for index, line in enumerate(spec.setup):
        lines += [_tell(f"setup {index}"), f"eval {_text(line)} || exit"]
    program = [] if spec.script is None else [f'"$runward_job"/{SCRIPT}']
    if spec.script is not None and not spec.script.startswith(b"#!"):
        program.insert(0, _text(own.shell or "/bin/bash"))
    lines += [_tell("script"), " ".join(["exec --", *program, *map(_text, spec.argv)])]
    return header(scheduler, spec, job) + _BODY.format(
        stem=stem(job),
        variable=scheduler.job_id_variable,
        number=job.attempt,
        base=_text(spec.cwd or WORK),
        lines="\n".join(f"    {line}" for line in lines),
    )


def own_request(scheduler: Scheduler, spec: JobSpec) -> Request:
    """What the user's script and raw directives ask for."""
    script = os.fsdecode(spec.script or b"")
    stated, raw = (
        scheduler.read_request(text)
        for text in (script, scheduler.header(Request(directives=spec.directives)))
    )
    return Request(
        name=raw.name or stated.name,
        stdout=raw.stdout or stated.stdout,
        stderr=raw.stderr or stated.stderr,
        workdir=(raw.workdir if raw.workdir != "." else None) or stated.workdir,
        shell=stated.shell,
    )


def read_outcome(data: bytes) -> Outcome | None:
    """None while some task that has started has not exited. Of several, the worst counts."""
    tasks: dict[str, list[list[str]]] = {}
    for line in data.decode(errors="replace").split("\n")[:-1]:
        task, *words = line.split(" ")
        tasks[task] = [words] if words == ["started"] else [*tasks.get(task, []), words]
    outcomes = []
    for told in tasks.values():
        match [words for words in told if words != ["terminated"]]:
            case [*_, stage, ["exited", status]] if status.isdecimal():
                setup_line = int(stage[1]) if stage[0] == "setup" else None
                outcomes.append(Outcome(int(status), setup_line, ["terminated"] in told))
            case _:
                return None
    return max(outcomes, key=lambda o: (o.terminated, o.exit_status), default=None)


def _tell(words: str) -> str:
    return f'echo "$runward_task {words}" >>"$runward_outcome"'


def _text(text: str) -> str:
    """A word for bash, on one line: Grid Engine would obey a line of it that starts with `#$`."""
    if text.isprintable():
        return quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def _path(pattern: str, name: str) -> str:
    """An output path of the user's, with the schedulers' usual placeholders filled in."""
    meanings = _MEANINGS | dict.fromkeys(("x", "JOB_NAME"), _text(name))
    parts = _PLACEHOLDER.split(pattern)
    return "".join(
        meanings[part[1:].lstrip("0123456789")] if at % 2 else _text(part)
        for at, part in enumerate(parts)
        if part
    )
