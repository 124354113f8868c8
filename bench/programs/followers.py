"""Plays many follower agents and their ranks to a real lead agent, with a connection for each.

It sends what real ones would, one message for each thing that a rank does. What ranks would do side
by side on their own nodes, such as saving files or flattening an exception, is done off the clock.
"""

import asyncio
import socket
import sys
import time
from collections import deque
from pathlib import Path

import msgspec
import probe
import workloads
from msgspec.structs import replace

from runward._agent.handshake import shake_hands
from runward._core.group import messages as m
from runward._core.pool.placement import Node
from runward._failures.capture import capture
from runward._failures.classify import death
from runward._model.reports import Row
from runward._os.reader import READ_SIZE
from runward._protocol.controller import Address, AgentConfig
from runward._protocol.framing import Parser, frame
from runward._protocol.nodes import FromWorkers, Present, StartWorkers, ToWorkers
from runward._store.folder import Folder

COMPLAINT = "rank <rank>: mat1 and mat2 shapes cannot be multiplied (64x1024 and 768x3072)"
_TO_WORKERS = msgspec.msgpack.Decoder(ToWorkers)


class Follower:
    def __init__(self, charter, node, cpus):
        self.name = f"node-{node}"
        self._socket = socket.create_connection((charter.lead.host, charter.lead.port))
        asyncio.run(shake_hands(self._socket, charter.secret, leads=False))
        self._socket.setblocking(True)
        self._parser, self._orders = Parser(_TO_WORKERS), deque()
        self.send(frame(Present(node, self.name, Node(cpus))))

    def await_start(self):
        request = self.receive(StartWorkers)
        self.ranks = range(request.first_rank, request.first_rank + len(request.grant.gpus))
        if request.master is None:
            self.send(self.encode(Address("127.0.0.1", 29500)))

    def encode(self, event):
        return frame(FromWorkers(0, [event]))

    def send(self, data):
        self._socket.sendall(data)

    def receive(self, kind):
        while not self._orders:
            if not (data := self._socket.recv(READ_SIZE)):
                sys.exit(f"Error: the lead hung up on {self.name}")
            self._orders += self._parser.feed(data)
        if not isinstance(order := self._orders.popleft().order, kind):
            sys.exit(f"Error: {self.name} expected a {kind.__name__}, and got {order}")
        return order

    def await_answers(self):
        waiting = set(self.ranks)
        while waiting:
            waiting -= set(self.receive(m.Reply).ranks)


class Group:
    def __init__(self, charter, per_node):
        self._folder = Folder(Path(charter.root))
        self._nodes = [Follower(charter, node, per_node) for node in range(1, charter.nodes)]
        for node in self._nodes:
            node.await_start()
        # Neighbours in this list are on different nodes, so the lead seldom reads two at once.
        self._ranks = [(node, node.ranks[at]) for at in range(per_node) for node in self._nodes]
        self._reports = 0
        self._send([(n, n.encode(m.Spawned(rank, n.name, 1000 + rank))) for n, rank in self._ranks])
        self.meet(m.Op.START)

    def report_for_a_second(self, began):
        """The reports are spread evenly over it, which wakes the lead most often."""
        row = self._next_row()
        for at, (node, rank) in enumerate(self._ranks):
            if (early_s := began + at / len(self._ranks) - time.monotonic()) > 0:
                time.sleep(early_s)
            node.send(node.encode(m.Report(rank, row)))

    def meet(self, op):
        return self._ask(self._from_each(lambda rank: m.Join(rank, op)))

    def stage(self):
        """Write a shard of 1 KB for each rank, and return the messages that report them."""
        row, shards = self._next_row(has_checkpoint=True), {}
        for _, rank in self._ranks:
            folder = self._folder.staging / f"1-{self._reports}-rank-{rank}"
            folder.mkdir(parents=True)
            (folder / f"shard-{rank}").write_bytes(workloads.PAYLOAD)
            shards[rank] = m.Shard(str(folder), source=f"/scratch/{rank}", rank=rank)
        return [
            *self._from_each(lambda rank: m.Report(rank, row, shards[rank])),
            *self._from_each(lambda rank: m.Staged(rank, self._reports)),
            *self._from_each(m.AwaitCommits),
        ]

    def commit(self, staged):
        took_s = self._ask(staged)
        if len(list(self._folder.checkpoints.glob("*/shard-*"))) != len(self._ranks):
            sys.exit("Error: the checkpoint lacks some shards")
        return took_s

    def last_words(self):
        fault, ending = deep_fault(), death(1, "", "", out_of_memory=False)
        return [
            *self._from_each(lambda rank: m.Raised(rank, on_rank(fault, rank))),
            *self._from_each(lambda rank: m.Exited(rank, ending)),
            *self._from_each(m.Gone),
        ]

    def fail(self, last_words):
        probe.note(raised_at=time.monotonic())
        self._send(last_words)

    def _next_row(self, **more):
        self._reports += 1
        row = Row(1, self._reports, time.time(), self._reports, workloads.metrics(0), **more)
        return msgspec.json.encode(row) + b"\n"

    def _from_each(self, event):
        return [(node, node.encode(event(rank))) for node, rank in self._ranks]

    def _send(self, messages):
        for node, data in messages:
            node.send(data)

    def _ask(self, messages):
        """Returns the seconds until every rank has its answer."""
        began = time.monotonic()
        self._send(messages)
        for node in self._nodes:
            node.await_answers()
        return time.monotonic() - began


def deep_fault():
    """An exception from inside nested modules, 20 frames down."""

    def call(depth):
        return forward(depth)

    def forward(depth):
        if depth == 1:
            raise RuntimeError(COMPLAINT)
        return call(depth - 1)

    try:
        forward(10)
    except RuntimeError as error:
        return capture(error)


def on_rank(fault, rank):
    texts = ("message", "traceback", "full_traceback")
    return replace(
        fault, **{key: getattr(fault, key).replace("<rank>", str(rank)) for key in texts}
    )


def main():
    """The benchmark reads the others' CPU clocks at each hold."""
    config = probe.config()
    charter = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=AgentConfig)
    group = Group(charter, config["per_node"])

    probe.hold("reports")
    began = time.monotonic()
    for second in range(config["seconds"]):
        group.report_for_a_second(began + second)
    group.meet(m.Op.BARRIER)  # So the lead has read them all.

    probe.hold("barrier")
    probe.note(barrier_s=group.meet(m.Op.BARRIER))

    probe.hold("staging")
    staged, last_words = group.stage(), group.last_words()
    probe.hold("checkpoint")
    probe.note(checkpoint_s=group.commit(staged))

    probe.hold("failure")
    group.fail(last_words)
    probe.hold("never")


if __name__ == "__main__":
    main()
