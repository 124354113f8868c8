"""The sbatch command, and the variables that it reads from the environment."""

from collections.abc import Iterable, Iterator
from posixpath import dirname
from shlex import quote

from runward.schedulers._directives import Option
from runward.schedulers._jobs import InPlaceRequest, Request
from runward.schedulers._slurm.directives import VARIABLES, Sbatch

# These describe the job that sbatch is called in. Passed on, they would be options to the new job's
# srun, or make it take itself for an array's task or for a job that was requeued.
_OF_THE_OUTER_JOB = (
    "SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_RESTART_COUNT SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU"
    " SLURM_MEM_PER_NODE SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_NTASKS_PER_GPU"
    " SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK SLURM_GPUS SLURM_GPUS_PER_NODE"
    " SLURM_GPUS_PER_TASK SLURM_GPUS_ON_NODE SLURM_GPU_BIND SLURM_TRES_BIND SLURM_CPU_BIND"
    " SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_DISTRIBUTION SLURM_ARRAY_TASK_COUNT"
)

# Slurm 22.05 puts the folder before a relative output path and then fills in the whole, so the job
# fails to launch in a folder with % or \ in its name. One backslash turns off every placeholder.
_ESCAPED_FOLDER = r"""$(printf %s "$PWD" | sed -e '/\\/!s/%/%%/g' -e 's/\\/&&/g')"""


def sbatch_command(path: str, request: Request, options: Iterable[Option]) -> str:
    """`options` are the script's. A variable would count for more than they do, so it is unset."""
    stated = {Sbatch.setting_of(option.key) for option in options}
    overriding = [name for name, key in VARIABLES.items() if Sbatch.setting_of(key) in stated]
    unset = f"unset SBATCH_WAIT {' '.join([_OF_THE_OUTER_JOB, *overriding])}"
    if isinstance(request, InPlaceRequest):
        return "; ".join([unset, *_in_place(path, request)])
    outputs = [
        f'{key}="{_ESCAPED_FOLDER}"/{quote(file)}'
        for key, file in (("--output", request.stdout), ("--error", request.stderr))
        if file and not file.startswith("/") and request.workdir in (None, ".")
    ]
    return " ".join([f"{unset}; sbatch --parsable", *outputs, "--", quote(path)])


def _in_place(path: str, request: InPlaceRequest) -> Iterator[str]:
    """Submit from where the user would have, so that Slurm reads their paths as they mean them."""
    own, chdir = request.own, quote(request.own.workdir or ".")
    yield f"rw_job=$PWD rw_logs={_ESCAPED_FOLDER}; cd -- {quote(request.start_dir)} 2>/dev/null"
    yield f'rw_work=$(cd -- {chdir} 2>/dev/null; printf %s "{_ESCAPED_FOLDER}")'
    for folder in filter(None, (dirname(file or "") for file in (own.stdout, own.stderr))):
        yield f"(cd -- {chdir} && mkdir -p -- {quote(folder)}) 2>/dev/null"
    output, error = _path(own.stdout, request.output), _path(own.stderr, request.stderr)
    options = f"--parsable --chdir={chdir} --open-mode=append --output={output} --error={error}"
    yield f'sbatch {options} -- "$rw_job"/{quote(path)} "$rw_job"'


def _path(users: str | None, ours: str | None) -> str:
    if users is None:
        return f'"$rw_logs"/{quote(ours or "")}'
    return quote(users) if users.startswith("/") else f'"$rw_work"/{quote(users)}'
