"""Inside an allocation that the user made: its nodes are used, and nothing is submitted."""

import math
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

from runward._backends.agent_process import TAIL_BYTES, reap
from runward._backends.base import Backend, NodeEvent, NodeRequest, Nodes
from runward._backends.batch.mailbox_client import MailboxClient
from runward._backends.batch.script import script_in_given_allocation
from runward._backends.batch.settings import BatchSettings
from runward._core.pool import messages as m
from runward._core.pool.policy import PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._model.spec import TrainSpec
from runward._os.processes import TOKEN_VARIABLE
from runward._os.reader import Reader
from runward._os.suspension import Watchdog
from runward._os.tasks import Wakeup
from runward._protocol.controller import ToAgent
from runward._protocol.mailbox import FORMAT, AllocationConfig, Mailbox
from runward._store import files
from runward._store.journal.lease import Lease


class GivenBackend(Backend):
    """Uses the batch job that the controller itself runs in, as its one allocation."""

    def __init__(
        self, lease: Lease, training: TrainSpec, settings: BatchSettings, nodes: int
    ) -> None:
        super().__init__(lease, training)
        self._settings, self._nodes = settings, nodes
        self.policy = PoolPolicy(
            is_fixed=True,
            is_shared=self._has_many_groups,
            max_allocations=1,
            linger_s=math.inf,
            per_node=settings.workers_per_node,
        )

    @asynccontextmanager
    async def acquire(self, request: NodeRequest) -> AsyncIterator[Nodes]:
        lease, settings = self._lease, self._settings
        mailbox = Mailbox(lease.folder.mailbox)
        mailbox.create(
            config := AllocationConfig(
                FORMAT,
                str(lease.folder.root),
                settings.cluster.scheduler,
                self._training.resources if self._training.resources.fewest else request.need,
                self._nodes,
                node=None,
                is_private=False,
                warning_s=settings.warning_s,
                interface=settings.interface,
                fence=str(lease.fence),
            )
        )
        key = os.urandom(4).hex()
        script = script_in_given_allocation(settings, config, mailbox, key)
        with closing(JobStep(lease, mailbox, script, key)) as step:
            yield step


class JobStep(Nodes):
    """Agents that this process has started in its job. They end when their standard input does."""

    def __init__(self, lease: Lease, mailbox: Mailbox, script: str, key: str) -> None:
        self._mailbox, self._key, self._token = mailbox, key, lease.holder.token
        self._printed, self._is_released, self._is_cancelled = b"", False, False
        self._wakeup = Wakeup()
        self._client = MailboxClient(mailbox, lease.segment, self._wakeup)
        self._process = subprocess.Popen(
            ["bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {TOKEN_VARIABLE: self._token},
            start_new_session=True,
        )
        self._watchdog = Watchdog(self._process.pid).start()
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            self._output = Reader(os.dup(pipe.fileno()), self._keep_tail, self._wakeup.set)

    def send(self, message: ToAgent) -> None:
        self._client.send(message)

    async def events(self) -> AsyncIterator[Sequence[NodeEvent]]:
        while not (self._output.closed or self._is_cancelled):
            yield self._client.collect()
            await self._client.wait()
        last, setup_line, was_released = (
            await self._client.collect_last(),
            self._setup_line(),
            self._is_released,
        )
        self.close()
        yield [*last, m.Gone() if was_released else self._ending(setup_line)]

    def release(self) -> None:
        assert self._process.stdin is not None
        self._is_released = True
        self._process.stdin.close()

    def cancel(self) -> None:
        if not self._mailbox.news.numbers:  # No agent has begun, and a set-up line may take long.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGTERM)
        self.release()
        self._is_cancelled = True
        self._wakeup.set()

    def close(self) -> None:
        if self._process.returncode is None:
            self.cancel()
            reap(self._process, self._token)
            self._watchdog.close()
            self._output.close()
            files.remove_tree(self._mailbox.folder)

    def _keep_tail(self, data: bytes) -> None:
        self._printed = (self._printed + data)[-TAIL_BYTES:]

    def _setup_line(self) -> str:
        """The script keeps the set-up line that it is running in a file."""
        with suppress(OSError):
            return self._mailbox.mark("setup", self._key).read_text(errors="replace")
        return ""

    def _ending(self, setup_line: str) -> m.Gone:
        status, output = self._process.returncode, self._printed.decode(errors="replace").strip()
        status = 128 - status if status < 0 else status
        if setup_line:
            reason = Why.SETUP_FAILED(line=setup_line, status=status)
            return m.Gone(Fault(Kind.USER, Exit.SETUP_FAILED, reason, output=output))
        reason = Why.JOB_STEP_EXITED(status=status)
        fault = Fault(Kind.USER, Exit.NONZERO_EXIT, reason, exit_code=status, output=output)
        return m.Gone(fault, is_exit=True)
