"""The nodes of other allocations that have joined this lead agent, for its elastic group."""

import itertools
from collections.abc import Callable

from runward._agent.group import Group
from runward._agent.peers import Peer
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.pool.messages import GuestLost
from runward._core.pool.placement import MAX_RANKS
from runward._model.faults import Fault
from runward._model.records import ROOT
from runward._protocol.channel import OpenChannel
from runward._protocol.controller import AgentMessage
from runward._protocol.nodes import Leaving, Signal


class Guests:
    """Keeps the guests from one group to the next, and tells the present group of them."""

    def __init__(self, send: Callable[[int, str, AgentMessage], None]) -> None:
        self._send, self._numbers = send, itertools.count(MAX_RANKS)
        self._nodes: dict[Peer, int] = {}
        self._group: Group | None = None
        self._leaving: set[Peer] = set()

    def admit(self, open_channel: OpenChannel) -> None:
        peer = Peer(open_channel, self._send, self)
        peer.present.add_done_callback(lambda _: self._add(peer))

    def serve(self, group: Group | None) -> None:
        self._group = group
        for peer in list(self._nodes):
            peer.hang_up(is_let_go=True) if peer in self._leaving else self._offer(peer)

    def let_go(self, nodes: tuple[int, ...]) -> None:
        for peer in [peer for peer, node in self._nodes.items() if node in nodes]:
            self._leaving.add(peer)
            peer.hang_up(is_let_go=True)

    def hang_up(self) -> None:
        """The group has another home now, which the guests are told to join."""
        for peer in list(self._nodes):
            self._leaving.add(peer)
            peer.hang_up(is_let_go=False)

    def on_notice(self, peer: Peer, notice: Signal | Leaving) -> None:
        if isinstance(notice, Signal):
            self._feed(i.WarnGroup(notice.name))
            return
        self._leaving.add(peer)
        if notice.vacate and self._group and peer in self._nodes:
            self._feed(m.NodeLeaving(self._nodes[peer], notice.vacate))
        elif notice.vacate:
            peer.hang_up(is_let_go=True)

    def on_lost(self, peer: Peer, fault: Fault) -> None:
        was_announced, node = peer in self._leaving, self._nodes.pop(peer, None)
        self._leaving.discard(peer)
        if node is None:
            return
        guest = peer.present.result().guest
        if not (was_announced or any(x.present.result().guest == guest for x in self._nodes)):
            self._send(0, ROOT, GuestLost(guest))
        self._feed(m.NodeLost(node))

    def _add(self, peer: Peer) -> None:
        if not peer.is_lost:
            self._nodes[peer] = next(self._numbers)
            peer.hang_up(is_let_go=True) if peer in self._leaving else self._offer(peer)

    def _offer(self, peer: Peer) -> None:
        present = peer.present.result()
        if self._group and present.grant:
            node = self._nodes[peer]
            self._group.add_node(
                node, peer.start_workers, present.grant, present.name, present.guest
            )

    def _feed(self, event: m.GroupEvent) -> None:
        if self._group:
            self._group.feed([event])
