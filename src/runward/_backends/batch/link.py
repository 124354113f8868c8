"""One allocation that is a batch job: its agents through a mailbox, and its job through a run."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from runward._backends.base import JobLink, Owner
from runward._backends.batch.mailbox_client import MailboxClient
from runward._backends.registry import Desk
from runward._batch.runner import JobLauncher
from runward._core import events as e
from runward._core import instructions as i
from runward._core.job.steps import Failed, Seen, Step, StepEnded, Trouble
from runward._core.pool.faults import NO_AGENTS, awaited, for_tenants
from runward._core.pool.pool import Allocation
from runward._model.faults import Fault
from runward._model.jobs import JobStatus, Phase
from runward._model.records import ROOT
from runward._model.spec import JobSpec
from runward._model.states import State
from runward._protocol.controller import Dismiss, FromAgent, Hello, Leaving, ToAgent
from runward._protocol.mailbox import AllocationConfig, Mailbox
from runward._store.journal.lease import Lease

STATUS_LAG_S = 90.0
"""A status that says that a job waits may be this much older than its agents' hello.

Busy schedulers answer slowly, and some sites answer from a cache.
"""

LEAVE_WAIT_S = 30.0
"""Agents that haven't gone this long after they should have are cancelled with their job."""


class MailboxLink(JobLink):
    def __init__(self, lease: Lease, desk: Desk, owner: Owner, allocation: Allocation) -> None:
        self._lease, self._desk, self._owner, self._allocation = lease, desk, owner, allocation
        self._name, self._loop = allocation.name, asyncio.get_running_loop()
        self._mailbox = Mailbox(lease.folder.of(self._name).mailbox)
        self._opening: asyncio.Task[None] | None = None
        self._post: MailboxClient | None = None
        self._job: JobLauncher | None = None
        self._backlog: list[FromAgent] = []
        self._was_up = False
        self._requeueable_at = math.inf
        """From then on, a job that is said to wait has been requeued."""
        self._is_staffed = False
        """Its agents are there to hear an order."""
        self._is_unwanted = self._is_ending = self._is_over = False

    def open(
        self, prepare: Callable[[], Awaitable[tuple[JobSpec, AllocationConfig] | Fault]]
    ) -> None:
        async def open_() -> None:
            result = await prepare()
            self._opening = None
            if isinstance(result, Fault):
                self._owner.on_gone(self._allocation, result)
                return
            spec, brief = result
            assert brief.node is not None
            self._mailbox.create(brief)
            self._connect(spec)
            self._owner.on_sized(self._allocation, [brief.node] * brief.nodes)
            self._desk.open(self._name, spec)

        self._opening = self._loop.create_task(open_())
        self._opening.add_done_callback(lambda task: task.cancelled() or task.result())

    def adopt(self, spec: JobSpec, mailbox: Mailbox, backlog: list[FromAgent]) -> None:
        self._mailbox, self._backlog = mailbox, backlog
        self._note_presence(backlog, -math.inf)
        self._loop.call_later(0, self._deliver, [])
        self._connect(spec)

    def send(self, message: ToAgent) -> None:
        assert self._post is not None
        self._post.send(message)
        if self._allocation.is_private and isinstance(message.order, i.HoldRestarts | i.StopGroup):
            self._is_unwanted = i.calls_off(message.order)
            self._cancel_if_unheard()
        if isinstance(message.order, i.StopGroup | i.CancelValidation):
            wait_s = message.order.grace_s + LEAVE_WAIT_S
            self._loop.call_later(wait_s, self._cancel_if_housing, message.ticket)

    def release(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
            self._loop.call_soon(self._owner.on_gone, self._allocation, None)
            return
        self.send(ToAgent(0, ROOT, Dismiss()))
        self._is_unwanted = True
        self._cancel_if_unheard()
        self._loop.call_later(LEAVE_WAIT_S, self._cancel)

    def kill(self) -> None:
        self._cancel()

    def close(self) -> None:
        if self._post and self._job:
            self._post.close()
            self._job.close()

    def perform(self, step: Step) -> None:
        assert self._job is not None
        self._job.perform(self._name, step)

    def finish(self, then: Callable[[], None]) -> None:
        """The tenants hear first, so that the job's end is on record only after theirs."""
        assert self._post is not None
        self._deliver([])
        self._post.collect()
        self.close()
        history = self._lease.histories[self._name]
        failed = None if history.is_aborting else history.last_failed
        fault = None if self._was_up or history.is_aborting else NO_AGENTS
        if failed and failed.failure:
            fault = for_tenants(failed.failure.cause, was_up=self._was_up)
        self._mailbox.begin_life()  # Should a node that was cut off come back, it writes no more.
        self._is_over = True
        self._owner.on_gone(self._allocation, fault)
        then()
        self._loop.call_soon(self._mailbox.clear)

    def _connect(self, spec: JobSpec) -> None:
        self._post = MailboxClient(self._mailbox, self._lease.segment, self._deliver)
        self._job = JobLauncher(self._lease, self._name, spec, self._on_step, lambda *_: None)

    def _deliver(self, messages: list[FromAgent]) -> None:
        self._note_presence(messages, time.monotonic())
        messages, self._backlog = self._backlog + messages, []
        self._owner.on_messages(self._allocation, messages)
        if any(isinstance(item.message, Hello) for item in messages):
            self._review()

    def _note_presence(self, messages: list[FromAgent], now: float) -> None:
        for item in messages:
            if isinstance(item.message, Hello):
                self._was_up, self._is_staffed, self._is_ending = True, True, False
                self._requeueable_at = now + STATUS_LAG_S
            elif isinstance(item.message, Leaving):
                self._requeueable_at = -math.inf
                if item.message.fault:
                    self._is_staffed, self._is_ending = False, True

    def _on_step(self, run: str, event: e.Event) -> None:
        self._desk.post(run, event)
        self._loop.call_soon(self._review)  # By then the job's machine has taken it in.
        match event:
            case StepEnded(result=Failed(trouble=Trouble.QUEUE_FULL)):
                self._owner.on_queue_full(self._allocation)
            case StepEnded(result=Seen(status=JobStatus(phase=Phase.WAITING))):
                self._see_waiting()
            case StepEnded(result=Seen(status=JobStatus(phase=Phase.RUNNING))) if self._is_staffed:
                self._requeueable_at = -math.inf

    def _see_waiting(self) -> None:
        assert self._post is not None
        self._deliver([])
        self._post.collect()
        if time.monotonic() >= self._requeueable_at:
            self._is_staffed = self._is_ending = False
            self._owner.on_requeued(self._allocation)
        self._cancel_if_unheard()

    def _review(self) -> None:
        history = self._lease.histories[self._name]
        if self._is_over:
            return
        job = history.attempts[-1].job if history.attempts else None
        is_news = history.outcome is None and not (self._is_staffed or self._is_unwanted)
        reason = history.reason or (
            awaited(job, is_ending=self._is_ending) if is_news and job and job.id else ""
        )
        self._owner.on_waiting(self._allocation, reason, stalled=history.state is State.PAUSED)
        if job and job.id and not self._allocation.is_asked:
            self._owner.on_asked(self._allocation)

    def _cancel_if_unheard(self) -> None:
        if self._is_unwanted and not self._is_staffed:
            self._cancel()

    def _cancel_if_housing(self, ticket: int) -> None:
        if ticket in self._allocation.tenants:
            self._cancel()

    def _cancel(self) -> None:
        if not self._is_over and not self._lease.histories[self._name].is_aborting:
            self._allocation.is_closing = True
            self._desk.post(self._name, e.AbortRequested("it is no longer needed"))
