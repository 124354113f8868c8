"""Inside an allocation that the user made: its nodes are used, and nothing is submitted."""

import asyncio
import math
import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from runward._backends.agent_process import TAIL_BYTES, reap
from runward._backends.base import Backend, Link, Owner
from runward._backends.batch.link import LEAVE_WAIT_S
from runward._backends.batch.mailbox_client import MailboxClient
from runward._backends.batch.script import script_in_given_allocation
from runward._core.pool.faults import for_tenants, setup_failed
from runward._core.pool.pool import Allocation, PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._model.spec import BatchSpec, SweepSpec
from runward._os.processes import TOKEN_VARIABLE
from runward._os.reader import Reader
from runward._os.suspension import Watchdog
from runward._protocol.controller import FromAgent, Hello, ToAgent
from runward._protocol.mailbox import FORMAT, AllocationConfig, Mailbox
from runward._store import files
from runward._store.journal.lease import Lease


class GivenBackend(Backend):
    def __init__(self, lease: Lease, settings: BatchSpec, nodes: int) -> None:
        self._lease, self._settings, self._nodes = lease, settings, nodes
        self.terms = PoolPolicy(
            is_given=True,
            is_shared=isinstance(lease.histories[ROOT].spec, SweepSpec),
            limit=1,
            linger_s=math.inf,
            per_node=settings.workers_per_node,
        )

    def acquire(self, owner: Owner, allocation: Allocation, groups: int) -> Link:
        lease, settings = self._lease, self._settings
        mailbox = Mailbox(lease.folder.mailbox)
        mailbox.create(
            AllocationConfig(
                FORMAT,
                str(lease.folder.root),
                settings.cluster.scheduler,
                allocation.need,
                self._nodes,
                node=None,
                is_private=False,
                warning_s=settings.warning_s,
                successor=str(lease.successor),
            )
        )
        key = os.urandom(4).hex()
        script = script_in_given_allocation(settings, self._nodes, mailbox, key)
        return _Step(owner, allocation, mailbox, script, mailbox.mark("setup", key), lease)


class _Step(Link):
    """The lead agent ends when its standard input does, and so with this process."""

    def __init__(
        self,
        owner: Owner,
        allocation: Allocation,
        mailbox: Mailbox,
        script: str,
        setup_mark: Path,
        lease: Lease,
    ) -> None:
        """The script keeps the set-up line that it is running in `setup_mark`."""
        self._mailbox, self._setup_mark, self._token = mailbox, setup_mark, lease.holder.token
        self._hear = partial(owner.on_messages, allocation)
        self._gone = partial(owner.on_gone, allocation)
        self._printed, self._was_up, self._is_released = b"", False, False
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
            self._output = Reader(os.dup(pipe.fileno()), self._keep_tail, self._end)
        self._post = MailboxClient(mailbox, lease.segment, self._deliver)

    def send(self, message: ToAgent) -> None:
        self._post.send(message)

    def release(self) -> None:
        self._hang_up()
        asyncio.get_running_loop().call_later(LEAVE_WAIT_S, self.kill)

    def _hang_up(self) -> None:
        assert self._process.stdin is not None
        if not self._was_up and not self._is_released:  # A set-up line may take any time.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGTERM)
        self._is_released = True
        self._process.stdin.close()

    def kill(self) -> None:
        if not self._output.closed:
            self._hang_up()
            self._end()

    def close(self) -> None:
        self._hang_up()
        self._post.close()
        reap(self._process, self._token)
        self._watchdog.close()
        self._output.close()
        files.remove_tree(self._mailbox.folder)

    def _deliver(self, messages: list[FromAgent]) -> None:
        self._was_up |= any(isinstance(item.message, Hello) for item in messages)
        self._hear(messages)

    def _keep_tail(self, data: bytes) -> None:
        self._printed = (self._printed + data)[-TAIL_BYTES:]

    def _end(self) -> None:
        was_released, setup_line = self._is_released, ""
        with suppress(OSError):
            setup_line = self._setup_mark.read_text(errors="replace")
        self._post.collect()
        self.close()
        status, output = self._process.returncode, self._printed.decode(errors="replace").strip()
        status = 128 - status if status < 0 else status
        message = f"their job step exited with status {status}"
        fault = Fault(Kind.USER, Exit.NONZERO_EXIT, message, exit_code=status, output=output)
        if setup_line:
            fault = setup_failed(setup_line, status, output)
        asyncio.get_running_loop().call_soon(
            self._gone, None if was_released else for_tenants(fault, was_up=self._was_up)
        )
