"""What a scheduler offers a job that holds nodes for workers. This is no part of the plugin API.

With any scheduler, a group can have a single node. The base class says how.
"""

from collections.abc import Mapping, Sequence

from runward._core.pool.placement import Node
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward.schedulers._jobs import Request
from runward.schedulers._replies import Reply


class Allocations:
    spans_nodes = False
    warns = False
    """The job's script gets SIGUSR1 before its time limit."""
    requeue_command = "false"
    """Run inside a job, this puts it back into the queue."""
    requeued_command = "true"
    """Run at the start of a job, this prints what `parse_requeued` reads."""
    nodes_command: str | None = None

    def parse_nodes(self, reply: Reply, request: Request) -> list[Node]:
        """Those that the request could get. Raises `SchedulerError` for an outage."""
        return []

    def directives(self, warning_s: int, *, requeue: bool) -> tuple[str, ...]:
        return ()

    def warning_test(self, directives: Sequence[str]) -> str | None:
        """If these ask for a signal before the time limit, a bash test of whether $1 is that."""
        return None

    def on_each_node(self, nodes: int) -> str:
        """What to put before a command, inside a job, for it to run once on each node."""
        return ""

    def given_nodes(self, environment: Mapping[str, str]) -> int:
        """How many nodes the job has in which this environment is found, if it is a job's."""
        return 0

    def place(self, environment: Mapping[str, str]) -> tuple[int, str | None, float | None]:
        """For a process on one of a job's nodes: the node's number, its name and its CPUs."""
        return 0, None, None

    def parse_requeued(self, text: str) -> Fault:
        return Fault(Kind.LOST, Exit.NODE_FAILURE, "the job lost a node, and was requeued")


def allocations_of(scheduler: str) -> Allocations:
    if scheduler != "slurm":
        return Allocations()
    from runward.schedulers._slurm.allocations import SlurmAllocations

    return SlurmAllocations()
