"""The script that is submitted. It claims the attempt, runs the user's, and writes the outcome.

The user's script stays a file of its own, so that it runs as written, under its own `#!`.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from runward._batch.outputs import measure_command
from runward._batch.shell import quoted
from runward._model.jobs import Submission
from runward._model.retry import RetryPolicy
from runward._model.spec import JobSpec
from runward.schedulers import Request, Scheduler
from runward.schedulers._jobs import InPlaceRequest

SCRIPT = "script"
WORK = "work"

# Every name starts with rw_, since setting one that the user has exported would change it for them.
_BODY = r"""
# A job that was submitted from the user's directory is given its own folder.
cd -- "${{1:-.}}" || exit 1
readonly rw_job=$PWD rw_stem=$PWD/{stem} rw_task={task} rw_in_place=${{1-}}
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
    echo "runward: job $rw_id is leaving, as this attempt belongs to $rw_owner" >>"$rw_stem.log"
    exit 0
fi
rw_tell started
# Lines that several nodes append may be lost, so each task of an array also leaves a file.
if [ -n "${{SLURM_ARRAY_TASK_COUNT-}}" ]; then
    (umask go-w; mkdir -p "$rw_stem.tasks"; : >"$rw_stem.tasks/$rw_task")
    rw_tell of "$SLURM_ARRAY_TASK_COUNT"
fi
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
rw_run <&0 &
rw_child=$!

rw_forward() {{
    rw_woken=yes rw_signal=$1
    kill -$1 $rw_child 2>/dev/null
    rw_warning=$({warning_command})
    [ -z "$rw_warning" ] || rw_tell "$rw_warning"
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
trap '' TERM HUP INT QUIT USR1 USR2 ALRM URG XCPU
{after_steps}rw_tell exited $rw_status
{measure}{epilogue}exit $rw_status
"""

_REDIRECT = r"""
# The script names a file, or a folder, for its output. The attempt's log becomes a link to it.
rw_redirect() {{
    local rw_path=$1 rw_stream=$2 rw_opened_as=$3 rw_is_per_task=$4
    # The scheduler may have filled the name in, and opened the file as this descriptor.
    [ -z "$rw_opened_as" ] || [ -z "$rw_in_place" ] || rw_path=$(readlink /proc/$$/fd/$rw_opened_as)
    case $rw_path in /*) rw_file=$rw_path ;; *) rw_file=$PWD/$rw_path ;; esac
    case $rw_path in */) mkdir -p -- "$rw_file" ;; *) mkdir -p -- "${{rw_file%/*}}/" ;; esac || exit
    [ ! -d "$rw_file" ] || rw_file=$rw_file/{name}.${{rw_stream:0:1}}${{rw_id%%[.[]*}}
    if [ -z "$rw_first" ]; then
        [ -z "$rw_is_per_task" ] || [ -n "${{SLURM_RESTART_COUNT-}}" ] || : {opening}"$rw_file"
        return 0
    fi
    : {opening}"$rw_file" || exit
    [ -f "$rw_file" ] || return 0
    echo "$rw_stream" $(wc -c <"$rw_file") >>"$rw_stem.starts"
    ln -sf -- "$rw_file" "$rw_stem.$rw_stream" || exit
}}
"""

_MEASURE = 'timeout -s KILL 10 bash -c {} >>"$rw_stem.outcome" 2>/dev/null\n'
"""A job whose script has ended must not meet its time limit over a large tree of outputs."""

_HOST = re.compile(r"^[\w.-]*:(?=/)")
_PLACEHOLDER = re.compile(
    r"(%\d*[%AaIJjNnrtux]|\$(?:JOB_ID|JOB_NAME|TASK_ID|USER|HOME|HOSTNAME)\b)"
)
_NUMBERS = {
    **dict.fromkeys(("A", "J", "JOB_ID"), '"$rw_id"'),
    "j": '"${SLURM_JOB_ID:-$rw_id}"',
    **dict.fromkeys(("n", "t"), "0"),
    "r": '"${SLURM_RESTART_COUNT:-0}"',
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
        requeue=own_request(scheduler, spec).requeue or (False if _counts_reruns(spec) else None),
        avoid_nodes=job.avoid,
        directives=(*spec.directives, *_rest_of_array(scheduler, spec, job)[0]),
    )
    return scheduler.header(request, os.fsdecode(spec.script or b""))


def _rest_of_array(
    scheduler: Scheduler, spec: JobSpec, job: Submission
) -> tuple[list[str], list[str]]:
    """The directives and the shell lines that leave out the tasks which have succeeded."""
    if not job.skipped:
        return [], []
    given = [*scheduler.read_request(os.fsdecode(spec.script or b"")).directives, *spec.directives]
    if (rest := scheduler._allocations.rest_of_array(given, job.skipped)) is None:
        return [], []
    return [rest[0]], [f"export {name}={value}" for name, value in rest[1].items()]


def _counts_reruns(spec: JobSpec) -> bool:
    """Whether the user has set a budget, which a scheduler's own requeues would not keep to."""
    if b"scontrol requeue" in (spec.script or b""):
        return False
    own, usual = spec.retry, RetryPolicy()
    return (own.max_failures, own.max_preemptions) != (usual.max_failures, usual.max_preemptions)


def takes_folder(script: bytes) -> bool:
    """Whether an uploaded script can be submitted in place. One of format 1 can't."""
    return b"rw_in_place" in script


def in_place(scheduler: Scheduler, spec: JobSpec, job: Submission, request: Request) -> Request:
    """Add what a scheduler needs to be called as the user would have called it."""
    if not scheduler._submits_in_place:
        return request
    own = own_request(scheduler, spec)
    stdout, stderr = (_for_scheduler(path, own, spec) for path in (own.stdout, own.stderr))
    if own.stderr is None and stdout != os.devnull:
        stderr = stdout
    return InPlaceRequest(
        **asdict(request),
        start_dir=spec.cwd or WORK,
        own=Request(workdir=own.workdir, stdout=stdout, stderr=stderr),
        output=f"{stem(job)}.out",
    )


def _for_scheduler(pattern: str | None, own: Request, spec: JobSpec) -> str | None:
    """Put the job's plain name into an output path. None if the wrapper has to make its folder."""
    if pattern is None:
        return None
    name = (own.name or spec.name).replace("%", "%%")
    filled = re.sub(r"%%|(%\d*x)", lambda found: name if found[1] else found[0], pattern)
    return None if re.search(r"%.*/|/$", filled) else filled


def start_folders(scheduler: Scheduler, spec: JobSpec) -> list[str]:
    """The folders that lead, one after another, from the job's own to where its script starts."""
    return list(filter(None, (spec.cwd or WORK, own_request(scheduler, spec).workdir)))


def write(scheduler: Scheduler, spec: JobSpec, job: Submission, *, has_agents: bool = False) -> str:
    """Return the script. With agents it records no warning, since they report unfinished work."""
    own = own_request(scheduler, spec)
    name, lines = own.name or spec.name, _rest_of_array(scheduler, spec, job)[1]
    if variable := scheduler.job_name_variable:  # Scripts build paths from it, so no token.
        lines.append(f"export {variable}={quoted(name)}")
    if scheduler._submits_in_place and not own.appends:  # The job's srun would take ours over.
        lines.append("unset SLURM_OPEN_MODE")
    if own.workdir not in (None, "."):
        lines.append(f"cd -- {quoted(own.workdir)} || exit")

    def redirect_to(path: str, stream: str, fd: int) -> str:
        opened = fd if _for_scheduler(path, own, spec) else "''"
        per_task = "yes" if is_per_task(path) else "''"
        return f"rw_redirect {_quoted_path(path, name)} {stream} {opened} {per_task}"

    if own.stdout:
        lines.append(f'{redirect_to(own.stdout, "out", 1)}; exec >>"$rw_file" 2>&1')
    if own.stderr and own.stderr != own.stdout:
        lines.append(f'{redirect_to(own.stderr, "err", 2)}; exec 2>>"$rw_file"')
    for index, line in enumerate(spec.setup):
        lines += [f"rw_tell setup {index}", f"eval {quoted(line)} || exit"]
    program = [] if spec.script is None else [f'"$rw_job"/{SCRIPT}']
    if spec.script is not None and not spec.script.startswith(b"#!"):
        program.insert(0, quoted(own.shell or "/bin/bash"))
    lines += ["rw_tell script", " ".join(["exec --", *program, *map(quoted, spec.argv)])]
    redirect = _REDIRECT.format(name=quoted(name), opening=">>" if own.appends else ">")
    head = header(scheduler, spec, job)
    directives = () if has_agents else scheduler.read_request(head).directives
    measure = measure_command(start_folders(scheduler, spec), dict(enumerate(spec.outputs)))
    has_steps = not has_agents and may_have_steps(scheduler, spec)
    preempted = scheduler._allocations.preempted_test if has_steps else None
    return head + _BODY.format(
        warning_command=scheduler._allocations.warning_command(directives) or ":",
        after_steps=f"{{ {preempted}; }} && rw_tell preempted\n" if preempted else "",
        measure=_MEASURE.format(quoted(measure)) if spec.outputs else "",
        epilogue=spec.epilogue,
        stem=stem(job),
        id=_first_set(scheduler.array_id_variables, f"${scheduler.job_id_variable}"),
        task=_first_set(scheduler.task_variables, "0"),
        redirect=redirect if own.stdout or own.stderr else "",
        number=job.attempt,
        base=quoted(spec.cwd or WORK),
        lines="\n".join(f"    {line}" for line in lines),
    )


def may_have_steps(scheduler: Scheduler, spec: JobSpec, output: str = "") -> bool:
    """Whether the job starts steps, which can fail or be signalled without its script."""
    texts = [(spec.script or b"").decode(errors="replace"), *spec.argv, output]
    return bool(scheduler.step_pattern and re.search(scheduler.step_pattern, "\n".join(texts)))


def is_per_task(path: str | None) -> bool:
    """Whether each task of an array fills this output path in differently."""
    return bool(re.search(r"%\d*[aJj]", path or ""))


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


def _first_set(variables: Sequence[str], otherwise: str) -> str:
    return "".join(f"${{{name}:-" for name in variables) + otherwise + "}" * len(variables)


def _quoted_path(pattern: str, name: str) -> str:
    """Quote an output path of the user's, filling in the schedulers' usual placeholders."""
    meanings = _NUMBERS | _WORDS | dict.fromkeys(("x", "JOB_NAME"), quoted(name))

    def fill(placeholder: str) -> str:
        key = placeholder[1:].lstrip("0123456789")
        width = placeholder[1 : -len(key)]
        is_padded = width and key in _NUMBERS
        return f'"$(printf %0{width}d {meanings[key]})"' if is_padded else meanings[key]

    parts = _PLACEHOLDER.split(_HOST.sub("", pattern))
    return "".join(fill(part) if at % 2 else quoted(part) for at, part in enumerate(parts) if part)
