"""The controller's end of the requests that people leave in the run's folder."""

import asyncio
from contextlib import suppress
from pathlib import Path

from runward._controller.controller import Controller
from runward._core import events as e
from runward._model.reasons import Why
from runward._model.records import ROOT
from runward._store import files, requests
from runward._store.journal.lease import Lease

POLL_S = 0.1
_EVENTS: dict[requests.Kind, e.Event] = {
    requests.Kind.ABORT: e.AbortRequested(Why.ABORT_REQUESTED()),
    requests.Kind.PAUSE: e.PauseRequested(),
    requests.Kind.RESUME: e.ResumeRequested(),
}


async def serve_requests(lease: Lease, controller: Controller) -> None:
    directory = files.make_folder(lease.folder.requests)
    aborts: set[Path] = set()  # These files stay until their senders remove them.
    while True:
        for request in requests.take(directory, lease.segment):
            if request.kind is requests.Kind.YIELD:
                if lease.holder.yields:
                    controller.dismiss()
                continue
            if request.kind is requests.Kind.STACKS:
                controller.spawn(_answer_stacks(request, controller))
            elif request.path not in aborts:
                controller.post(*_event_for(request))
                await controller.handled()  # Whoever asked must be able to read of the effect.
            if request.kind is requests.Kind.ABORT:
                aborts.add(request.path)
            else:
                requests.remove(request.path)
        await asyncio.sleep(POLL_S)


def _event_for(request: requests.Request) -> tuple[str, e.Event]:
    if request.kind is requests.Kind.RETRY:  # A trial that has ended has no machine.
        return ROOT, e.RetryRequested(True, None if request.run == ROOT else request.run)
    if request.kind is requests.Kind.RESIZE:
        return request.run, e.ResizeRequested(request.size)
    return request.run, _EVENTS[request.kind]


async def _answer_stacks(request: requests.Request, controller: Controller) -> None:
    stacks = await controller.pool.stacks_of(request.run)
    with suppress(OSError):
        files.replace(requests.reply_path(request.path), stacks.encode())
