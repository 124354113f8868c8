"""When an attempt's checkpoints are committed, and when the ranks that wait for them go on."""

from collections import deque

from runward._core.group import messages as m
from runward._core.group.lockstep import Lockstep, Round, decode_row
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.reasons import Why
from runward._model.reports import Row


class CommitQueue:
    """Commits the checkpoints that all ranks have passed, one at a time and in order."""

    def __init__(self, outbox: Outbox, lockstep: Lockstep) -> None:
        self._outbox, self._lockstep = outbox, lockstep
        self.is_busy = False
        self._is_closed = self._has_warned = False
        self._last_ranks: list[int] | None = None
        self._automatic: deque[tuple[tuple[m.Shard, ...], Row]] = deque()

    @property
    def has_automatic(self) -> bool:
        return bool(self._automatic)

    def add_automatic(self, shards: tuple[m.Shard, ...], row: Row) -> None:
        if not self._is_closed:
            self._automatic.append((shards, row))

    def add_rescue(self, shard: m.Shard, row: Row) -> None:
        """A rescue is the attempt's last commit, and waits for no report that is incomplete."""
        self._automatic.append(((shard,), row))
        self._is_closed = True

    def advance(self) -> None:
        """Start the next commit, if it is ready. Raises `Disagreement`."""
        if self._automatic and not self.is_busy:
            self.is_busy = True
            self._outbox.do(m.Commit(self._outbox.log.next.next_index, *self._automatic[0], None))
        if not (self._is_closed or self.is_busy) and (round_ := self._lockstep.paired_round()):
            self._commit(round_)
        self._release()

    def finish(self, manifest: Manifest) -> None:
        self.is_busy = False
        self._automatic.popleft() if manifest.is_automatic else self._lockstep.close_round()
        news = r.CheckpointCommitted(manifest)
        self._outbox.log.apply(news, self._outbox.now)
        self._release()  # Before the news, or the controller may wake first and take their core.
        self._outbox.send(news)

    def close(self, *, has_failed: bool = False) -> None:
        """Take no more reports. If the commit under way `has_failed`, it is not waited for."""
        self._is_closed, self.is_busy = True, self.is_busy and not has_failed
        if has_failed:
            self._automatic.clear()

    def _commit(self, round_: Round) -> None:
        index = self._outbox.log.next.next_index
        if round_.commit is None or round_.commit.index != index:  # An automatic save took it.
            shards = tuple(shard for _, shard in sorted(round_.shards.items()))
            round_.commit = m.Commit(index, shards, decode_row(round_.row), round_.validation)
            if round_.copying:
                self._outbox.do(m.Draft(round_.commit))
        if round_.copying:
            return
        ranks = sorted(round_.shards)
        if self._last_ranks not in (None, ranks) and not (self._has_warned or round_.commit.state):
            self._has_warned = True
            self._outbox.tell(r.Noted(Why.SHARD_RANKS_CHANGED(now=ranks, before=self._last_ranks)))
        self.is_busy, self._last_ranks = True, ranks
        self._outbox.do(round_.commit)

    def _release(self) -> None:
        if self._lockstep.awaiting and (ranks := self._lockstep.release()):
            latest = self._outbox.log.next.latest
            self._outbox.do(m.Reply(ranks, m.Answer(latest=latest.location if latest else None)))
