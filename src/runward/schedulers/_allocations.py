"""What a scheduler can do for a job that holds nodes for workers. It is not in the plugin API."""

import re
from collections.abc import Mapping, Sequence

from runward._core.group.lead import Notice
from runward._core.pool.placement import Node
from runward._model.data import Data
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.tasks import Ranges
from runward.schedulers._jobs import Request
from runward.schedulers._replies import Reply

_OF_JOB = re.compile(
    r"SLURM_(?!CONF|CLUSTERS|JWT|TIME_FORMAT)\w+|SLURMD_\w+|LSB_(JOB|HOSTS|MCPU)\w*"
    r"|PBS_(JOB\w+|NODE\w+|O_\w+|TASKNUM|ENVIRONMENT)|SGE_(TASK|HGR|O|STD)\w*|PE_HOSTFILE|NSLOTS"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|HOSTNAME|RUNWARD_ATTEMPT"
)


class ListedNode(Data, frozen=True):
    name: str
    size: Node
    is_up: bool


class Wishes(Data, frozen=True):
    """What a user's directives ask for, besides the settings of a `Request`."""

    cpus_per_gpu: int | None = None
    warning_signal: str = "SIGUSR1"
    warning_s: float | None = None


class AllocationSupport:
    """A scheduler's commands for allocations. These defaults give one node, and never requeue."""

    spans_nodes = False
    warns = False
    """True if the job's script gets SIGUSR1 before its time limit."""
    requeue_command = "false"
    """Run inside a job, this puts the job back into the queue."""
    requeued_command = "true"
    """Run at the start of a job, this prints what `parse_requeued` reads."""
    preempted_test: str | None = None
    """Run inside a job, this succeeds if its preemption has begun."""
    limits_command = notice_command = "true"
    """Run at a job's start, and when it is signalled, these print what `parse_notice` reads."""
    defaults_cpus_per_gpu = False
    """True if a site may give each GPU some CPUs, unless the job says how many it wants."""
    outlasting_nodes: tuple[str, ...] = ()
    """The directives with which a job goes on when it loses a node other than its first."""
    has_dependencies = False
    """True if `placing` can have a job wait for others to end."""

    def placing(self, given: Sequence[str], after: Sequence[str]) -> tuple[str, ...]:
        """Return the directives of a small job that goes where one with the `given` ones does."""
        return ()

    def rest_of_array(
        self, given: Sequence[str], done: Ranges
    ) -> tuple[str, dict[str, int]] | None:
        """Return the directive for an array's other tasks, and the variables of the whole array."""
        return None

    def minimums_command(self, job_id: str) -> str | None:
        """Return a command that shows the least that a job like this one must ask for."""
        return None

    def raised_to(self, minimums: Reply, request: Request) -> Request:
        return request

    def is_of_job(self, variable: str) -> bool:
        """Whether a scheduler sets this variable to describe the job that it runs."""
        return bool(_OF_JOB.fullmatch(variable))

    def nodes_command(self, request: Request) -> str | None:
        """Return a command that lists the cluster's nodes, for `parse_nodes`."""
        return None

    def parse_nodes(self, reply: Reply, request: Request) -> list[ListedNode]:
        """Return the nodes that the request could get. Raises `SchedulerError` for an outage."""
        return []

    def wishes(self, request: Request) -> Wishes:
        return Wishes()

    def directives(
        self, given: Sequence[str], warning_s: int, *, requeue: bool, least_cpus: int | None
    ) -> tuple[str, ...]:
        """Return the user's directives, with those that an allocation needs."""
        return tuple(given)

    def parse_notice(self, text: str) -> Notice:
        return Notice()

    def warning_command(self, directives: Sequence[str]) -> str | None:
        """Return bash that prints `warned` or `preempted` if signal $1 is the job's warning."""
        return None

    def on_each_node(
        self, nodes: int, environment: Mapping[str, str], *, outlasts_nodes: bool = False
    ) -> str:
        """Return the prefix that runs a command once on each node.

        `environment` is that of the user's own job, and is empty for one that we submit.
        """
        return ""

    def given_nodes(self, environment: Mapping[str, str]) -> int:
        """Return the number of nodes of the job that this environment is in, or 0 outside a job."""
        return 0

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, Node | None]:
        """Return the index, the name and the size of the job's node that has this environment."""
        return 0, None, None

    def is_held_after_failure(self, reason: str) -> bool:
        """Whether a job that waits for this reason failed to launch, and will wait for ever."""
        return False

    def lives_command(self, job_id: str) -> str | None:
        """Return a command that lists how each start of a job has ended, for `has_lost_node`."""
        return None

    def has_lost_node(self, reply: Reply) -> bool | None:
        """Whether a job was last requeued for a node's failure. None until that is on record."""
        return False

    def parse_requeued(self, text: str) -> Fault:
        return Fault(Kind.LOST, Exit.NODE_FAILURE, "the job lost a node, and was requeued")
