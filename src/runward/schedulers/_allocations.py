"""What a scheduler can do for a job that holds nodes for workers. It is not in the plugin API."""

from collections.abc import Mapping, Sequence

from runward._core.pool.placement import Node
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward.schedulers._jobs import Request
from runward.schedulers._replies import Reply


class AllocationSupport:
    """A scheduler's commands for allocations. These defaults give one node, and never requeue."""

    spans_nodes = False
    warns = False
    """True if the job's script gets SIGUSR1 before its time limit."""
    requeue_command = "false"
    """Run inside a job, this puts the job back into the queue."""
    requeued_command = "true"
    """Run at the start of a job, this prints what `parse_requeued` reads."""
    nodes_command: str | None = None
    """This lists the cluster's nodes, for `parse_nodes`."""

    def parse_nodes(self, reply: Reply, request: Request) -> list[Node]:
        """Return the nodes that the request could get. Raises `SchedulerError` for an outage."""
        return []

    def directives(self, warning_s: int, *, requeue: bool) -> tuple[str, ...]:
        return ()

    def warning_test(self, directives: Sequence[str]) -> str | None:
        """Return a bash test of whether signal $1 is the time limit's warning, if one is due."""
        return None

    def on_each_node(self, nodes: int) -> str:
        """Return the prefix that makes a command, inside a job, run once on each node."""
        return ""

    def given_nodes(self, environment: Mapping[str, str]) -> int:
        """Return the number of nodes of the job that this environment is in, or 0 outside a job."""
        return 0

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, float | None]:
        """Return the index, the name and the CPUs of the job's node that has this environment."""
        return 0, None, None

    def parse_requeued(self, text: str) -> Fault:
        return Fault(Kind.LOST, Exit.NODE_FAILURE, "the job lost a node, and was requeued")
