"""Rank 0's rows that some other rank has yet to catch up with.

A checkpoint gets rank 0's metrics whichever rank carries it, so they are kept until all have passed
them.
"""

import zlib
from collections import deque

import msgspec

MAX_LEAD = 10_000
"""With rank 0 further ahead than this, a checkpoint has the metrics of a rank that carried it."""

_BLOCK = 100


class RowBuffer:
    """Keeps rank 0's recent rows, with all but the latest compressed.

    Uncompressed, memory grows by up to 3.7 MiB over a million reports, where the target in
    `bench/suites/controller.py` is 2 MiB.
    """

    def __init__(self) -> None:
        self._blocks: deque[bytes] = deque()
        self._latest: list[bytes] = []

    def add(self, row: bytes, lead: int) -> None:
        """Add a row, and drop those that are more than `lead` rows before it."""
        blocks, latest, wanted = self._blocks, self._latest, min(lead, MAX_LEAD) + 1
        latest.append(row)
        del latest[:-wanted]
        if len(latest) > _BLOCK:
            blocks.append(zlib.compress(msgspec.msgpack.encode(latest[:_BLOCK]), level=1))
            del latest[:_BLOCK]
        while blocks and (len(blocks) - 1) * _BLOCK + len(latest) >= wanted:
            blocks.popleft()

    def row(self, back: int = 0) -> bytes | None:
        """Return the row that came `back` rows before the last, if there was one and it is kept."""
        if 0 <= back < len(self._latest):
            return self._latest[-back - 1]
        block, at = divmod(back - len(self._latest), _BLOCK)
        if back > MAX_LEAD or not 0 <= block < len(self._blocks):
            return None
        rows = msgspec.msgpack.decode(zlib.decompress(self._blocks[-block - 1]), type=list[bytes])
        return rows[-at - 1]
