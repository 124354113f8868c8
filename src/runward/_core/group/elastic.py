"""When an elastic group starts, when it changes its size, and which guests it lets go."""

import math
from random import Random

from msgspec.structs import replace

from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.elastic_attempt import ElasticAttempt
from runward._core.group.outbox import Outbox
from runward._core.group.roster import Layout, Roster, size_of
from runward._model import records as r
from runward._model.reasons import Why
from runward._model.timing import Straggler

EXPECT_S = 3.0
"""How long a start waits for the nodes that the pool has announced."""
GATHER_S = 90.0
"""How long it waits for the fewest."""
SETTLE_S = 3.0
"""Nodes tend to come together, so growth waits this long after the last."""
SLOW_S, SLOW_RESTARTS, SLOW_GAIN = 10.0, 5, 1.1
"""A slow node is left after this long and so many restarts' time, for at least this speed-up."""


class Elasticity:
    """Follows the nodes that come and go, and tells the running attempt when to make way."""

    def __init__(self, outbox: Outbox) -> None:
        order = outbox.log.next
        self._outbox, self._roster = outbox, Roster(order.spec.sizes, order.wanted)
        self._expected = order.expected
        self._used: Layout = {}
        """The running attempt's."""
        self._attempt: ElasticAttempt | None = None
        self._keeps_size = self._is_asked = False
        """The second: a person has asked for a size that the group has not had since."""
        self._changed_at, self._could_grow_since = -math.inf, math.inf
        self._judged: Straggler | None = None
        self._slow_node = ""
        self.deadline = math.inf
        """When `review` is next due."""

    @property
    def can_go_on_here(self) -> bool:
        """If not, the pool has to find the group more nodes, or another lead agent."""
        return any(not self._roster.members[node].guest for node in self._layout())

    def take(self, event: m.NodeEvent | i.Resize) -> None:
        roster, log = self._roster, self._outbox.log
        match event:
            case i.Resize(size, forgives):
                roster.wanted, self._is_asked = size, True
                if forgives:
                    log.next = replace(log.next, spent=log.next.spent.forgiving())
            case m.NodeJoined(node, member):
                roster.members[node] = member
            case m.NodeLost(node):
                roster.remove(node)
            case m.NodeLeaving(node, vacate) if node in roster.members:
                roster.leaving.add(node)
                if self._attempt and node in self._used:
                    self._attempt.vacate_some(vacate)
        self._changed_at = self.deadline = self._outbox.now

    def may_start(self, *, is_overdue: bool) -> bool:
        size = size_of(self._layout())
        return size > 0 and (size >= min(self._expected, self._roster.wanted) or is_overdue)

    def begin_attempt(self, random: Random) -> ElasticAttempt:
        self._used, self._expected, self._slow_node = self._layout(), 0, ""
        self._is_asked &= size_of(self._used) != self._roster.wanted
        self._could_grow_since, self._judged, self.deadline = math.inf, None, self._outbox.now
        guests = self._roster.guests_in(self._used)
        self._attempt = ElasticAttempt(self._outbox, random, self._used, guests)
        return self._attempt

    def end_attempt(self) -> None:
        self._used, self._attempt = {}, None
        self._let_go(tuple(self._roster.leaving))

    def review(self, *, is_held: bool) -> None:
        """This follows every event, and does little unless something has changed."""
        attempt = self._attempt
        assert attempt is not None
        now, slow = self._outbox.now, attempt.straggler
        if slow != self._judged and attempt.has_been_slow_for(
            max(SLOW_S, SLOW_RESTARTS * attempt.start_s)
        ):
            self._judged, self.deadline = slow, now
            self._slow_node = self._node_to_leave(slow, attempt) if slow else ""
        if attempt.keeps_size != self._keeps_size:
            self._keeps_size, self.deadline = attempt.keeps_size, now
        if now < self.deadline:
            return
        target, settled_at = self._layout(), self._changed_at + SETTLE_S
        due_at = math.inf if is_held else self._due_at(target, attempt.start_s)
        attempt.want_resize(self._resizing(target) if now >= due_at else None)
        if now >= settled_at:
            self._let_go(
                self._roster.spare(self._used if self._keeps_size else self._used | target)
            )
        self.deadline = min((at for at in (due_at, settled_at) if at > now), default=math.inf)

    def _layout(self, slow_node: str = "") -> Layout:
        bad = {*self._outbox.log.next.spent.bad_nodes, slow_node or self._slow_node}
        return self._roster.layout(bad)

    def _due_at(self, target: Layout, restart_s: float) -> float:
        """Growth waits until the new nodes would have done as much work as a restart costs."""
        now, before, after = self._outbox.now, size_of(self._used), size_of(target)
        is_ending = self._used.keys() - (self._roster.members.keys() - self._roster.leaving)
        if not target or target == self._used or is_ending:
            self._could_grow_since = math.inf
            return math.inf
        is_complete = after == self._roster.wanted
        if after <= before or (self._is_asked and is_complete):
            return now
        self._could_grow_since = min(self._could_grow_since, now)
        worth_it_at = self._could_grow_since + restart_s * before / (after - before)
        return max(worth_it_at, self._changed_at + (0.0 if is_complete else SETTLE_S))

    def _resizing(self, target: Layout) -> r.Resizing:
        sizes = {"before": size_of(self._used), "after": size_of(target)}
        if node := self._slow_node:
            return r.Resizing(Why.RESIZED_FOR_STRAGGLER("", node=node, **sizes), node)
        why = Why.RESIZED_ON_REQUEST if self._is_asked else Why.RESIZED_FOR_NODES
        return r.Resizing(why("", **sizes))

    def _node_to_leave(self, slow: Straggler, attempt: ElasticAttempt) -> str:
        """A step takes as long as the rank with the most to do. Batches are dealt in turn."""
        name, batches, size = attempt.host_of(slow.rank), attempt.micro_batches, size_of(self._used)
        rest = self._layout(name)
        if not (batches and rest) or any(self._roster.members[node].name == name for node in rest):
            return ""
        with_it = max(slow.ratio * len(range(slow.rank, batches, size)), math.ceil(batches / size))
        return name if with_it >= SLOW_GAIN * math.ceil(batches / size_of(rest)) else ""

    def _let_go(self, nodes: tuple[int, ...]) -> None:
        for node in nodes:
            self._roster.remove(node)
        if nodes:
            self._outbox.do(m.LetGo(nodes))
