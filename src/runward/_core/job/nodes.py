"""The nodes that a job has run on, and those that its next attempt is to keep off."""

from collections import Counter
from collections.abc import Sequence

from runward._core.history import Attempt
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.jobs import JobStatus, Submission

NODE_STRIKES = 2


def known_nodes(job: Submission, status: JobStatus) -> tuple[str, ...]:
    """For a job that is on its way out, Slurm names only the nodes that it has yet to leave."""
    return job.nodes if set(status.nodes) <= set(job.nodes) else status.nodes


def nodes_to_avoid(attempts: Sequence[Attempt], known_bad: Sequence[str]) -> tuple[str, ...]:
    """The nodes to leave out, unless the scheduler has refused a job that did so."""
    failed = [(a.job, a.failure.cause) for a in attempts if a.job and a.failure]
    if any(job.avoid and fault.kind is Kind.REFUSED for job, fault in failed):
        return ()
    strikes = Counter(n for job, f in failed if f.exit is Exit.NODE_FAILURE for n in job.nodes)
    return tuple(
        sorted({*known_bad, *(n for n, count in strikes.items() if count >= NODE_STRIKES)})
    )
