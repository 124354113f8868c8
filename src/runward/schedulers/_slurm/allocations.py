"""What Slurm can do for a job that holds nodes for workers."""

import re
from collections.abc import Mapping, Sequence

from runward._core.pool.placement import Node
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward.schedulers._allocations import AllocationSupport
from runward.schedulers._jobs import Request
from runward.schedulers._replies import Reply

# These describe the job's own tasks. To srun they are options, and would give an agent one task's.
_PER_TASK = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK"
    " SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_DISTRIBUTION SLURM_GPU_BIND SLURM_TRES_BIND"
)
_NOT_FOUND = 127
_SIGNAL = re.compile(r"""--signal[= ]+["']?R?BR?:(?:SIG)?(\w+)(?:@(\d+))?""", re.IGNORECASE)
_EARLY_S = 90
"""Slurm may send the signal a minute early, and the node's clock may differ from its own."""


class SlurmAllocationSupport(AllocationSupport):
    """Slurm's allocations span nodes, are warned of their time limit, and can be requeued."""

    spans_nodes = warns = True
    # scancel ends a job's steps first, and scontrol would bring even a cancelled job back.
    requeue_command = (
        '[ "$(squeue --noheader --all --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]'
        ' && scontrol requeue "$SLURM_JOB_ID"'
    )
    requeued_command = (
        '[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || {'
        ' grep -aoh "JOB $SLURM_JOB_ID ON .* DUE TO .*" "$job_log";'
        ' sacct --noheader --parsable2 --allocations --duplicates --jobs="$SLURM_JOB_ID"'
        " --format=State; }"
    )
    nodes_command = "unset SINFO_PARTITION; sinfo --noheader --Node --all --format='%N|%P|%c|%m|%G'"

    def parse_nodes(self, reply: Reply, request: Request) -> list[Node]:
        if reply.returncode == _NOT_FOUND:  # The submission will say so.
            return []
        wanted, nodes = (request.queue or "").split(","), {}
        for row in (line.split("|") for line in reply.check().lines):
            if len(row) == 5 and row[2].isdecimal() and row[3].isdecimal():
                name, partition, cpus, memory_mb, gres = row
                if partition.rstrip("*") in wanted or (
                    partition.endswith("*") and not request.queue
                ):
                    gpus = re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)(?=[,(]|$)", gres)
                    # A site that doesn't schedule memory gives each node 1 MB.
                    memory = int(memory_mb) if int(memory_mb) > 1 else None
                    nodes[name] = Node(int(cpus), sum(map(int, gpus)), memory)
        return list(nodes.values())

    def directives(self, warning_s: int, *, requeue: bool) -> tuple[str, ...]:
        # Without B:, the signal would go to every process, and kill data loaders.
        return f"--signal=B:USR1@{warning_s}", "--requeue" if requeue else "--no-requeue"

    def warning_test(self, directives: Sequence[str]) -> str | None:
        """A person may send the signal too, so it is no warning if the job's end is far off."""
        if not (asked := [found for text in directives if (found := _SIGNAL.match(text))]):
            return None
        name, before_s = asked[-1][1].upper(), int(asked[-1][2] or 60)
        end = 'SLURM_TIME_FORMAT=%s squeue --noheader --all --jobs="$SLURM_JOB_ID" --format=%e'
        return (
            f'{{ [ "$1" = {name} ] || [ "$(kill -l "$1")" = {name} ]; }} &&'
            f" {end} 2>/dev/null | awk -v soon=$(($(date +%s) + {before_s + _EARLY_S}))"
            " '!/^[0-9]+$/ || $1 > soon { late++ } END { exit NR && late == NR }'"
        )

    def on_each_node(self, nodes: int) -> str:
        unset = " ".join(f"-u {name}" for name in _PER_TASK.split())
        return (
            f"env {unset} srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 --whole"
            " --overlap --cpu-bind=none --mpi=none --export=ALL --input=0 --kill-on-bad-exit=0"
            " --wait=10 --job-name=runward"
        )

    def given_nodes(self, environment: Mapping[str, str]) -> int:
        count = environment.get("SLURM_JOB_NUM_NODES", "")
        return int(count) if count.isdecimal() and environment.get("SLURM_JOB_ID") else 0

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, float | None]:
        cpus = environment.get("SLURM_CPUS_ON_NODE", "")
        number, name = int(environment.get("SLURM_NODEID", 0)), environment.get("SLURMD_NODENAME")
        return number, name, float(cpus) if cpus.isdecimal() else None

    def parse_requeued(self, text: str) -> Fault:
        """Accounting comes last and wins: the log words a node's failure like a requeue."""
        known = (
            r"NODE_FAIL|PREEMPTED|REQUEUED|TIMEOUT|PREEMPTION|TIME LIMIT|JOB REQUEUE|NODE FAILURE"
        )
        match (re.findall(known, text) or [""])[-1]:
            case "PREEMPTED" | "PREEMPTION":
                return Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job was preempted")
            case "REQUEUED":
                return Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job was requeued")
            case "TIMEOUT" | "TIME LIMIT":
                return OUT_OF_TIME
        return super().parse_requeued(text)
