"""Pairing what the ranks of one attempt do: their n-th reports, and their collectives.

Ranks may be any number of reports apart. A report costs the same however many ranks there are,
and only those that carry a checkpoint are remembered. Whenever ranks can be proved never to meet,
`Disagreement` is raised, so that nobody waits for ever.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from runward._core.group.messages import Commit, Op, Report, Shard
from runward._core.group.rows import RowBuffer
from runward._model.checkpoints import ValidationRequest
from runward._model.reasons import Reason, Why
from runward._model.reports import Row


class Disagreement(Exception):
    """The ranks will never meet."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Round(msgspec.Struct):
    """The ranks' n-th reports, if any of them has a checkpoint or asks for validation."""

    row: bytes
    shards: dict[int, Shard] = {}
    ordinals: dict[int, int] = {}
    """For each rank with a shard, how many it has carried so far."""
    copying: set[int] = set()
    validation: ValidationRequest | None = None
    commit: Commit | None = None


def decode_row(row: bytes) -> Row:
    return msgspec.json.decode(row, type=Row)


class Lockstep:
    """Counts each rank's reports, and holds a checkpoint or a collective until all reach it."""

    def __init__(self, size: int, start: int) -> None:
        self._size = size
        self._counts = [start] * size
        self._ranks_at = Counter({start: size})
        self.floor = self.ceiling = start
        """The fewest and the most reports that any rank has made."""
        self._carried = [0] * size
        self.last_saved = self.last_validated = 0
        """The last report to which any rank gave a checkpoint, and the last to be validated."""
        self._lead = RowBuffer()
        self._rounds: dict[int, Round] = {}
        self.awaiting: set[int] = set()
        """The ranks that wait for their reports to be paired and committed."""
        self._op = Op.START
        self.joined: dict[int, bytes | None] = {}
        self.returned: set[int] = set()
        self._least_awaited = self._least_returned = math.inf
        """The fewest reports among those ranks, so that an event needn't look at them all."""

    @property
    def last_row(self) -> Row | None:
        row = self._lead.row()
        return decode_row(row) if row else None

    def report(self, report: Report) -> None:
        rank = report.rank
        number = self._counts[rank] = self._counts[rank] + 1
        self._ranks_at[number] += 1
        self._ranks_at[number - 1] -= 1
        if number > self.ceiling:
            self.ceiling = number
        if not self._ranks_at[number - 1]:
            del self._ranks_at[number - 1]
            if self.floor == number - 1:
                self.floor = number
        if rank == 0:
            self._lead.add(report.row, number - self.floor)
            if number in self._rounds:
                self._rounds[number].row = report.row
        if report.shard or report.validation:
            self._contribute(report, number)

    def _contribute(self, report: Report, number: int) -> None:
        if number not in self._rounds:
            self._rounds[number] = Round(self._lead.row(self._counts[0] - number) or report.row)
        round_ = self._rounds[number]
        round_.validation = round_.validation or report.validation
        if report.validation:
            self.last_validated = max(self.last_validated, number)
        if report.shard:
            self.last_saved = max(self.last_saved, number)
            self._carried[report.rank] += 1
            round_.shards[report.rank] = report.shard
            round_.ordinals[report.rank] = self._carried[report.rank]
            round_.copying.add(report.rank)

    def staged(self, rank: int, number: int) -> None:
        self._rounds[number].copying.discard(rank)

    def paired_round(self) -> Round | None:
        """The oldest open round, if all ranks are past it. It stays open until `close_round`."""
        number = min(self._rounds, default=None)
        if number is None or number > self.floor:
            return None
        round_ = self._rounds[number]
        if round_.commit:  # It has passed these checks, and is asked for after every event.
            return round_
        if not round_.shards:
            raise Disagreement(Why.NOTHING_TO_VALIDATE(report=number))
        # A `State` has files from a rank only while that rank's parts differ from rank 0's.
        is_users = not any(shard.state for shard in round_.shards.values())
        if is_users and len(set(round_.ordinals.values())) > 1:
            counts = [[rank, count] for rank, count in sorted(round_.ordinals.items())]
            raise Disagreement(Why.SHARD_COUNTS_DIFFER(report=number, counts=counts))
        if len({shard.path if shard.external else "" for shard in round_.shards.values()}) > 1:
            raise Disagreement(Why.SHARD_PLACES_DIFFER(report=number))
        return round_

    @property
    def has_paired_round(self) -> bool:
        return min(self._rounds, default=math.inf) <= self.floor

    def close_round(self) -> None:
        del self._rounds[min(self._rounds)]

    def await_commits(self, rank: int) -> None:
        self.awaiting.add(rank)
        self._least_awaited = min(self._least_awaited, self._counts[rank])

    def leave(self, rank: int) -> None:
        self.returned.add(rank)
        self._least_returned = min(self._least_returned, self._counts[rank])

    def release(self) -> tuple[int, ...]:
        """The ranks whose wait for commits is over."""
        settled = min(self.floor, min(self._rounds, default=self.floor + 1) - 1)
        if settled < self._least_awaited:
            return ()
        ranks = tuple(rank for rank in self.awaiting if self._counts[rank] <= settled)
        self.awaiting.difference_update(ranks)
        self._least_awaited = min((self._counts[rank] for rank in self.awaiting), default=math.inf)
        return ranks

    def join(self, rank: int, op: Op, value: bytes | None) -> tuple[bytes, ...] | None:
        """Once all ranks have joined, returns the values that they brought, in rank order."""
        if self.joined and op is not self._op:
            raise Disagreement(
                Why.COLLECTIVES_DIFFER(**self._collective, other=op.value, rank=rank)
            )
        self._op, self.joined[rank] = op, value
        if len(self.joined) < self._size:
            return None
        joined, self.joined = self.joined, {}
        return tuple(value for _, value in sorted(joined.items()) if value is not None)

    def check(self) -> None:
        """Raise if some rank is sure never to catch up."""
        if self._least_returned < self.ceiling and any(
            self._counts[rank] < self.ceiling for rank in self.returned
        ):
            raise Disagreement(Why.REPORTS_DIFFER(counts=self.counts))
        if self.returned and self.joined:
            why = Why.RETURNED_BEFORE_COLLECTIVE
            raise Disagreement(why(**self._collective, returned=sorted(self.returned)))
        if self.awaiting and self.joined:
            awaited = max(self._counts[rank] for rank in self.awaiting)
            joined = self.joined if awaited > self.floor else ()
            if behind := [rank for rank in joined if self._counts[rank] < awaited]:
                why = Why.REPORTS_DIFFER_AT_COLLECTIVE
                raise Disagreement(why(counts=self.counts, op=self._op.value, ranks=behind))

    @property
    def _collective(self) -> dict[str, Any]:
        return {"op": self._op.value, "ranks": sorted(self.joined)}

    def is_at_rest(self, failed: Collection[int]) -> bool:
        """Whether every rank has failed, has returned or waits for others."""
        at_rest = (failed, self.returned, self.joined, self.awaiting)
        # The sum is cheap, and the union is not.
        return sum(map(len, at_rest)) >= self._size == len(set().union(*at_rest))

    @property
    def looks_uneven(self) -> bool:
        """Whether ranks are further apart than they should stay. One report may, if none waits."""
        lead = self.ceiling - self.floor
        return lead > 1 or (lead == 1 and bool(self.awaiting))

    @property
    def counts(self) -> list[list[int]]:
        """Each rank, with how many reports it has made."""
        return [[rank, count] for rank, count in enumerate(self._counts)]
