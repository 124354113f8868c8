"""An allocation that is a batch job. Its agents are reached through a mailbox."""

from collections.abc import AsyncIterator, Sequence

from runward._backends.base import JobHandle, NodeEvent, Nodes
from runward._backends.batch.mailbox_client import MailboxClient
from runward._core.pool import messages as m
from runward._core.pool.placement import Node
from runward._model.records import ROOT
from runward._protocol.controller import Dismiss, ToAgent


class JobNodes(Nodes):
    """One batch job's nodes: takes orders by mailbox, and yields their news and its status."""

    def __init__(
        self, job: JobHandle, client: MailboxClient, sizes: Sequence[Node], cluster_size: int
    ) -> None:
        self._job, self._client, self.sizes, self.cluster_size = job, client, sizes, cluster_size

    def send(self, message: ToAgent) -> None:
        self._client.send(message)

    def release(self) -> None:
        self.send(ToAgent(0, ROOT, Dismiss()))

    def cancel(self) -> None:
        self._job.cancel()

    async def events(self) -> AsyncIterator[Sequence[NodeEvent]]:
        """What the agents wrote comes before what the scheduler said, which may be older."""
        job = self._job
        while not job.has_ended:
            results, job.results = tuple(job.results), []
            yield [*self._client.collect(), m.JobSeen(job.history, results)]
            await self._client.wait()
        failed = job.history.last_failed
        fault = failed.failure.cause if failed and failed.failure else None
        gone = m.Gone() if job.history.is_aborting else m.Gone(fault, is_exit=True)
        yield [*await self._client.collect_last(), gone]
