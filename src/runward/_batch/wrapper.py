"""The script that is submitted. It claims the attempt, runs the user's, and writes the outcome.

The user's script stays a file of its own, so that it runs as written, under its own `#!`.

The outcome file gets a line for each change: the task (of an array), then `started`, `setup N`,
`script`, `terminated`, `warned` or `exited STATUS`. The starts file says, for a log that is a link
to a file of the user's, how much was in that file already.
"""

import os
import re
from collections.abc import Sequence
from shlex import quote
from typing import Any

from runward._model.jobs import ScriptOutcome, Submission
from runward._model.spec import JobSpec
from runward.schedulers import Request, Scheduler

SCRIPT = "script"
WORK = "work"

# Every name starts with rw_, since setting one that the user has exported would change it for them.
_BODY = r"""
readonly rw_job=$PWD rw_stem=$PWD/{stem} rw_task={task}
rw_id={id}
case $rw_id in *\[*\]*) rw_id=${{rw_id%%\[*}}[]${{rw_id#*\]}} ;; esac
rw_tell() {{ echo "$rw_task $*" >>"$rw_stem.outcome"; }}

# If a reply was lost, this attempt may have been submitted twice. Only one job may run it.
rw_claim() (
    umask go-w
    draft=$rw_stem.claim.$(uname -n).$$
    trap 'rm -f "$draft"' EXIT
    echo "$rw_id" >"$draft" || exit
    ln "$draft" "$rw_stem.claim" || {{ set -C; echo "$rw_id" >"$rw_stem.claim"; }}
)
if rw_claim 2>/dev/null; then rw_first=yes; else rw_first=; fi
rw_owner=$(cat "$rw_stem.claim") || exit 1
if [ "$rw_owner" != "$rw_id" ]; then
    echo "runward: job $rw_id is leaving, as this attempt belongs to $rw_owner"
    exit 0
fi
rw_tell started
{redirect}
rw_run() {{
    trap - INT QUIT # The shell ignores these in what it starts with &.
    trap 'exit $(($? ? $? : 1))' EXIT # Leaving before the `exec` below is never a success.
    exec >>"$rw_stem.out" 2>&1
    cd -- {base} || exit
    for rw_name in SLURM_SUBMIT_DIR PBS_O_WORKDIR SGE_O_WORKDIR LS_SUBCWD; do
        [ -z "${{!rw_name-}}" ] || export "$rw_name=$PWD"
    done
    export RUNWARD_ATTEMPT={number}
{lines}
}}
rw_run &
rw_child=$!

rw_forward() {{
    rw_woken=yes rw_signal=$1
    kill -$1 $rw_child 2>/dev/null
    if {warning_test}; then rw_tell warned; fi
}}
trap 'rw_tell terminated; rw_forward TERM' TERM
for rw_name in HUP INT QUIT USR1 USR2 ALRM URG XCPU; do
    trap "rw_forward $rw_name" $rw_name
done
rw_woken=yes
while [ -n "$rw_woken" ]; do
    rw_woken=
    wait $rw_child
    rw_status=$?
done
# bash 5.2 loses the status of a child that dies of a signal just as it gets one itself.
[ $rw_status -ge 0 ] || rw_status=$((128 + $(kill -l $rw_signal)))
rw_tell exited $rw_status
exit $rw_status
"""

_REDIRECT = r"""
# The script names a file, or a folder, for its output. The attempt's log becomes a link to it.
rw_redirect() {{
    case $1 in /*) rw_file=$1 ;; *) rw_file=$PWD/$1 ;; esac
    case $1 in */) mkdir -p -- "$rw_file" ;; *) mkdir -p -- "${{rw_file%/*}}/" ;; esac || exit
    [ ! -d "$rw_file" ] || rw_file=$rw_file/{name}.${{2:0:1}}${{rw_id%%[.[]*}}
    [ -n "$rw_first" ] || return 0
    : {opening}"$rw_file" || exit
    [ -f "$rw_file" ] || return 0
    echo "$2" $(wc -c <"$rw_file") >>"$rw_stem.starts"
    ln -sf -- "$rw_file" "$rw_stem.$2" || exit
}}
"""

_OUTCOME_LINE = re.compile(r"\w+ (started|setup \d+|script|terminated|warned|exited \d+)")
_HOST = re.compile(r"^[\w.-]*:(?=/)")
_PLACEHOLDER = re.compile(r"(%\d*[%AaIJjNux]|\$(?:JOB_ID|JOB_NAME|TASK_ID|USER|HOME|HOSTNAME)\b)")
_NUMBERS = {
    **dict.fromkeys(("A", "J", "JOB_ID"), '"$rw_id"'),
    "j": '"${SLURM_JOB_ID:-$rw_id}"',
    **dict.fromkeys(("a", "I", "TASK_ID"), '"$rw_task"'),
}
_WORDS = {
    "%": "%",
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
        requeue=own_request(scheduler, spec).requeue,
        avoid_nodes=job.avoid,
        directives=spec.directives,
    )
    return scheduler.header(request, os.fsdecode(spec.script or b""))


def write(scheduler: Scheduler, spec: JobSpec, job: Submission, *, has_agents: bool = False) -> str:
    """Return the script. With agents it records no warning, since they report unfinished work."""
    own = own_request(scheduler, spec)
    name, lines = own.name or spec.name, []
    if variable := scheduler.job_name_variable:  # Scripts build paths from it, so no token.
        lines.append(f"export {variable}={_quoted(name)}")
    if own.workdir not in (None, "."):
        lines.append(f"cd -- {_quoted(own.workdir)} || exit")
    if own.stdout:
        lines.append(f'rw_redirect {_quoted_path(own.stdout, name)} out; exec >>"$rw_file" 2>&1')
    if own.stderr and own.stderr != own.stdout:
        lines.append(f'rw_redirect {_quoted_path(own.stderr, name)} err; exec 2>>"$rw_file"')
    for index, line in enumerate(spec.setup):
        lines += [f"rw_tell setup {index}", f"eval {_quoted(line)} || exit"]
    program = [] if spec.script is None else [f'"$rw_job"/{SCRIPT}']
    if spec.script is not None and not spec.script.startswith(b"#!"):
        program.insert(0, _quoted(own.shell or "/bin/bash"))
    lines += ["rw_tell script", " ".join(["exec --", *program, *map(_quoted, spec.argv)])]
    redirect = _REDIRECT.format(name=_quoted(name), opening=">>" if own.appends else ">")
    head = header(scheduler, spec, job)
    warning_test = scheduler._allocations.warning_test(
        () if has_agents else scheduler.read_request(head).directives
    )
    return head + _BODY.format(
        warning_test=warning_test or "false",
        stem=stem(job),
        id=_first_set(scheduler.array_id_variables, f"${scheduler.job_id_variable}"),
        task=_first_set(scheduler.task_variables, "0"),
        redirect=redirect if own.stdout or own.stderr else "",
        number=job.attempt,
        base=_quoted(spec.cwd or WORK),
        lines="\n".join(f"    {line}" for line in lines),
    )


def own_request(scheduler: Scheduler, spec: JobSpec) -> Request:
    """What the user's script and raw directives ask for."""
    script = os.fsdecode(spec.script or b"")
    stated = scheduler.read_request(script)
    raw = scheduler.read_directives(spec.directives)
    both = scheduler.read_directives([*stated.directives, *spec.directives])
    return Request(
        name=raw.name or stated.name,
        stdout=raw.stdout or stated.stdout,
        stderr=raw.stderr or stated.stderr,
        workdir=raw.workdir or stated.workdir,
        shell=stated.shell,
        requeue=both.requeue,
        appends=both.appends,
    )


def read_outcome(data: bytes) -> ScriptOutcome | None:
    """Return the worst outcome among the tasks, or None while one has started and not exited."""
    tasks: dict[str, list[list[str]]] = {}
    for line in data.decode(errors="replace").split("\n")[:-1]:
        if not _OUTCOME_LINE.fullmatch(line):  # NFS mangles what two nodes append at once.
            continue
        task, *words = line.split(" ")
        tasks[task] = [words] if words == ["started"] else [*tasks.get(task, []), words]
    outcomes = []
    for events in tasks.values():
        signals = ["terminated"] in events, ["warned"] in events
        match [words for words in events if words not in (["terminated"], ["warned"])]:
            case [*_, ["setup", line], ["exited", status]]:
                outcomes.append(ScriptOutcome(int(status), int(line), *signals))
            case [*_, ["exited", status]]:
                outcomes.append(ScriptOutcome(int(status), None, *signals))
            case _:
                return None
    return max(outcomes, key=lambda o: (o.terminated, o.exit_status, o.warned), default=None)


def read_starts(data: bytes) -> dict[str, int]:
    """Return the offset at which this attempt's output begins, for each stream."""
    return {s.decode(): int(at) for s, at in re.findall(rb"(out|err) (\d+)\n", data)}


def _first_set(variables: Sequence[str], otherwise: str) -> str:
    return "".join(f"${{{name}:-" for name in variables) + otherwise + "}" * len(variables)


def _quoted(text: str) -> str:
    """Quote text for bash on one line, since Grid Engine obeys any line that starts with `#$`."""
    if text.isprintable():
        return quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def _quoted_path(pattern: str, name: str) -> str:
    """Quote an output path of the user's, filling in the schedulers' usual placeholders."""
    meanings = _NUMBERS | _WORDS | dict.fromkeys(("x", "JOB_NAME"), _quoted(name))

    def fill(placeholder: str) -> str:
        key = placeholder[1:].lstrip("0123456789")
        width = placeholder[1 : -len(key)]
        is_padded = width and key in _NUMBERS
        return f'"$(printf %0{width}d {meanings[key]})"' if is_padded else meanings[key]

    parts = _PLACEHOLDER.split(_HOST.sub("", pattern))
    return "".join(fill(part) if at % 2 else _quoted(part) for at, part in enumerate(parts) if part)
