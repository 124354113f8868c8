"""What Slurm can do for a job that holds nodes for workers."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from shlex import quote

from msgspec.structs import replace

from runward._core.group.lead import Notice
from runward._core.pool.placement import Node
from runward._core.task_queue import positions, ranges_of
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.tasks import Ranges
from runward.schedulers._allocations import AllocationSupport, ListedNode, Wishes
from runward.schedulers._directives import UserOptions
from runward.schedulers._jobs import Request
from runward.schedulers._replies import Reply
from runward.schedulers._slurm.directives import Sbatch
from runward.schedulers._slurm.hostlist import expand

# These describe the job's own tasks. To srun they are options, and would give an agent one task's.
_GPU_BINDING = "SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND"
_PER_TASK = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK"
    f" SLURM_DISTRIBUTION {_GPU_BINDING}"
)
_UP = re.compile(r"(idle|mix|alloc|comp|plnd)[^*$]?")
"""A suffix of ~ or # is a node that is powered down or up. With * it doesn't answer."""
_NOT_FOUND = 127
_NO_CLUSTER = r"No cluster .* known|can't be reached now|invalid entry for"
_SIGNAL = re.compile(r"(?:(?P<to>[RB]+):)?(?:SIG)?(?P<name>\w+)(?:@(?P<s>\d+))?", re.IGNORECASE)
_ARRAY_PART = re.compile(r"(\d+)(?:-(\d+)(?::(\d+))?)?")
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
    preempted_test = (
        'timeout 5 scontrol --oneliner show job "$SLURM_JOB_ID" | grep -q " PreemptTime=[0-9]"'
    )
    limits_command = "timeout 5 scontrol show config | grep '^KillWait'"
    notice_command = (
        'echo "Now=$(date +%s)";'
        ' SLURM_TIME_FORMAT=%s timeout 5 scontrol --oneliner show job "$SLURM_JOB_ID"'
    )
    defaults_cpus_per_gpu = has_dependencies = True
    outlasting_nodes = ("--no-kill",)

    def placing(self, given: Sequence[str], after: Sequence[str]) -> tuple[str, ...]:
        kept = [each.text for each in _options(given) if each.key in ("--clusters", "--constraint")]
        numbers = ":".join(id_.partition(";")[0] for id_ in after)
        return *kept, *[f"--dependency=afterany:{numbers}"] * bool(after)

    def rest_of_array(
        self, given: Sequence[str], done: Ranges
    ) -> tuple[str, dict[str, int]] | None:
        """A script may work out its share from the array's size, which must seem as it was."""
        asked, percent, limit = _options(given).value("--array").partition("%")
        parts = [(int(a), int(b or a), int(step or 1)) for a, b, step in _ARRAY_PART.findall(asked)]
        tasks = {task for first, last, step in parts for task in range(first, last + 1, step)}
        if not (rest := ranges_of(sorted(tasks - {*positions(done)}))):
            return None
        listed = ",".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in rest)
        whole = {"COUNT": len(tasks), "MIN": min(tasks), "MAX": max(tasks)}
        whole["STEP"] = parts[0][2] if len(parts) == 1 else 1
        return f"--array={listed}{percent}{limit}", {
            f"SLURM_ARRAY_TASK_{k}": whole[k] for k in whole
        }

    def minimums_command(self, job_id: str) -> str:
        """Without DenyOnLimit, a job under its QOS's minimum is accepted, and never runs."""
        number, _, cluster = job_id.partition(";")
        control = "scontrol --oneliner" + f" --clusters={quote(cluster)}" * bool(cluster)
        return (
            f"job=$({control} show job {quote(number)}); queue=${{job#* Partition=}};"
            f' names=$({{ echo "$job"; {control} show partition "${{queue%%[ ,]*}}"; }}'
            " | grep -io ' QOS=[^ ]*' | cut -d= -f2 | paste -sd,);"
            ' sacctmgr --noheader --parsable2 show qos "name=${names:-none}" format=MinTRES'
        )

    def raised_to(self, minimums: Reply, request: Request) -> Request:
        def least(resource: str) -> int | None:
            found = re.findall(rf"(?m)(?:^|,){resource}=(\d+)([MGT]?)", minimums.stdout)
            return max((int(n) * 1024 ** "MGT".find(unit) for n, unit in found), default=None)

        return replace(request, cpus=least("cpu"), gpus=least("gres/gpu"), memory_mb=least("mem"))

    def nodes_command(self, request: Request) -> str:
        clusters = _options(request.directives).value("--clusters")
        on = f" --clusters={quote(clusters)}" if clusters else ""
        return (
            f"unset SINFO_PARTITION; sinfo{on} --noheader --Node --all --format='%N|%P|%c|%m|%G|%t'"
        )

    def parse_nodes(self, reply: Reply, request: Request) -> list[ListedNode]:
        if reply.returncode == _NOT_FOUND or reply.says(_NO_CLUSTER):  # The submission will say so.
            return []
        wanted, nodes = (request.queue or "").split(","), {}
        for row in (line.split("|") for line in reply.check().lines):
            if len(row) == 6 and row[2].isdecimal() and row[3].isdecimal():
                name, partition, cpus, memory_mb, gres, state = row
                is_default = partition.endswith("*") and not request.queue
                gpus = re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)(?=[,(]|$)", gres)
                # A site that doesn't schedule memory gives each node 1 MB.
                memory = int(memory_mb) if int(memory_mb) > 1 else None
                has_memory = not memory or memory >= (request.memory_mb or 0)
                if (partition.rstrip("*") in wanted or is_default) and has_memory:
                    size = Node(int(cpus), sum(map(int, gpus)), memory)
                    nodes[name] = ListedNode(name, size, bool(_UP.fullmatch(state)))
        given = _options(request.directives)
        demanded, excluded = (expand(given.value(key)) for key in ("--nodelist", "--exclude"))
        allowed = (nodes.keys() & demanded or nodes.keys()) - {*excluded}
        return [node for name, node in nodes.items() if name in allowed]

    def wishes(self, request: Request) -> Wishes:
        given = _options(request.directives)
        cpus = given.value("--cpus-per-gpu")
        wishes = Wishes(int(cpus) if cpus.isdecimal() else None)
        if not (asked := _SIGNAL.fullmatch(given.value("--signal"))):
            return wishes
        name = {"10": "USR1", "15": "TERM"}.get(asked["name"], asked["name"].upper())
        if name not in ("USR1", "TERM"):
            raise UsageError(
                f"--signal={asked[0]} can't be honoured: workers are warned with USR1 or TERM"
            )
        return replace(wishes, warning_signal=f"SIG{name}", warning_s=float(asked["s"] or 60))

    def directives(
        self, given: Sequence[str], warning_s: int, *, requeue: bool, least_cpus: int | None
    ) -> tuple[str, ...]:
        if least_cpus:  # Each task gets a CPU, and unlike --cpus-per-task this keeps DefCpuPerGPU.
            others = (o.text for o in _options(given) if Sbatch.setting_of(o.key) != "tasks")
            given = (*others, f"--ntasks-per-node={least_cpus}")
        # The last --signal counts. Without B:, it would go to every process, and kill data loaders.
        return "--requeue" if requeue else "--no-requeue", *given, f"--signal=B:USR1@{warning_s}"

    def parse_notice(self, text: str) -> Notice:
        """A job that is no longer RUNNING has been preempted with no grace time."""
        fields = dict(re.findall(r"\b(KillWait|Now|JobState|PreemptTime|EndTime) *= *(\w+)", text))
        numbers = {name: int(value) for name, value in fields.items() if value.isdecimal()}
        notice = Notice(numbers["KillWait"]) if "KillWait" in numbers else Notice()
        if fields.get("JobState", "RUNNING") != "RUNNING":
            return replace(notice, grace_s=0.0)
        if {"PreemptTime", "EndTime", "Now"} <= numbers.keys():
            return replace(notice, grace_s=max(0.0, numbers["EndTime"] - numbers["Now"]))
        return notice

    def warning_command(self, directives: Sequence[str]) -> str | None:
        """A person may send the signal too, so it is no warning if the job's end is far off."""
        asked = _SIGNAL.fullmatch(_options(directives).value("--signal"))
        if not asked or "B" not in (asked["to"] or "").upper():
            return None
        name, before_s = asked["name"].upper(), int(asked["s"] or 60)
        times = (
            'SLURM_TIME_FORMAT=%s squeue --noheader --all --jobs="$SLURM_JOB_ID"'
            " --Format=EndTime:30,PreemptTime:30"
        )
        return (
            f'{{ [ "$1" = {name} ] || [ "$(kill -l "$1")" = {name} ]; }} &&'
            f" {times} 2>/dev/null | awk -v soon=$(($(date +%s) + {before_s + _EARLY_S}))"
            " '$2 ~ /^[0-9]+$/ { cut++ } $1 !~ /^[0-9]+$/ || $1 > soon { late++ }"
            """ END { if (cut) print "preempted"; else if (!NR || late < NR) print "warned" }'"""
        )

    def on_each_node(
        self, nodes: int, environment: Mapping[str, str], *, outlasts_nodes: bool = False
    ) -> str:
        srun = (
            f"srun --nodes={nodes} --whole --overlap --cpu-bind=none --mpi=none --export=ALL"
            " --input=0 --kill-on-bad-exit=0 --job-name=runward"
        ) + " --no-kill" * outlasts_nodes
        # Such a job's GPUs come only with its tasks. So all of them start, and one on a node stays.
        if environment.get("SLURM_GPUS_PER_TASK"):
            first = quote('[ "$SLURM_LOCALID" != 0 ] || exec "$@"')
            return f"{_without(_GPU_BINDING)} {srun} --wait=0 sh -c {first} sh"
        tasks = f"--ntasks={nodes} --ntasks-per-node=1 --wait={0 if outlasts_nodes else 10}"
        return f"{_without(_PER_TASK)} {srun} {tasks}"

    def given_nodes(self, environment: Mapping[str, str]) -> int:
        return _number(environment, "SLURM_JOB_NUM_NODES") if environment.get("SLURM_JOB_ID") else 0

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, Node | None]:
        number = partial(_number, environment)
        cpus = number("SLURM_CPUS_ON_NODE")
        memory_mb = number("SLURM_MEM_PER_NODE") or cpus * number("SLURM_MEM_PER_CPU")
        size = Node(cpus, memory_mb=memory_mb or None) if cpus else None
        return number("SLURM_NODEID"), environment.get("SLURMD_NODENAME"), size

    def is_held_after_failure(self, reason: str) -> bool:
        return bool(re.search(r"fail\w*[ _]requeued[ _]held", reason))

    def lives_command(self, job_id: str) -> str:
        number, _, cluster = job_id.partition(";")
        on = f" --clusters={quote(cluster)}" if cluster else ""
        columns = "--noheader --parsable2 --allocations --duplicates --format=JobID,State"
        return f"sacct{on} {columns} --jobs={quote(number)}"

    def has_lost_node(self, reply: Reply) -> bool | None:
        """An array's tasks, whose ids aren't plain numbers, are left to Slurm."""
        states = re.findall(r"^\d+\|(?!PENDING)(\w+)", reply.stdout, re.MULTILINE)
        return None if "RUNNING" in states else states[-1:] == ["NODE_FAIL"]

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


def _without(variables: str) -> str:
    return " ".join(["env", *(f"-u {name}" for name in variables.split())])


def _options(directives: Sequence[str]) -> UserOptions:
    return UserOptions(Sbatch().merge(Request(directives=tuple(directives), requeue=None)))


def _number(environment: Mapping[str, str], name: str) -> int:
    return int(value) if (value := environment.get(name, "")).isdecimal() else 0
