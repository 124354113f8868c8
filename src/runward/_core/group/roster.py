"""The nodes that an elastic group has, and which of them its next attempt would use."""

from collections import Counter
from collections.abc import Collection

from runward._core.group.messages import Member

Layout = dict[int, int]
"""The number of workers on each node, in the order of the ranks."""


class Roster:
    """The lead agent's own nodes come first, and then the guests' as they have joined."""

    def __init__(self, sizes: range, wanted: int) -> None:
        self.sizes, self.wanted = sizes, wanted or sizes[-1]
        self.members: dict[int, Member] = {}
        self.leaving: set[int] = set()

    def layout(self, bad: Collection[str]) -> Layout:
        """Bad nodes serve only to reach the fewest. Empty if even with them there are too few."""
        staying = {node: each for node, each in self.members.items() if node not in self.leaving}
        if sum(each.workers for each in staying.values()) < self.sizes[0]:
            return {}
        sound = sum(each.workers for each in staying.values() if each.name not in bad)
        above = max(0, min(sound, self.wanted) - self.sizes[0])
        left, layout = self.sizes[above // self.sizes.step], {}
        for node in sorted(staying, key=lambda node: staying[node].name in bad):
            if count := min(left, staying[node].workers):
                layout[node], left = count, left - count
        return layout

    def guests_in(self, layout: Layout) -> dict[str, int]:
        counts = Counter[str]()
        for node, count in layout.items():
            counts[self.members[node].guest] += count
        return {guest: count for guest, count in counts.items() if guest}

    def spare(self, used: Collection[int]) -> tuple[int, ...]:
        """The nodes of the guests that have none among these. A job is given back whole."""
        kept = {"", *(self.members[node].guest for node in used if node in self.members)}
        return tuple(node for node, each in self.members.items() if each.guest not in kept)

    def remove(self, node: int) -> None:
        self.members.pop(node, None)
        self.leaving.discard(node)


def size_of(layout: Layout) -> int:
    return sum(layout.values())
