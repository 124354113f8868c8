"""When an attempt's checkpoints are committed, and when the ranks that wait for them go on."""

from runward._core.group import messages as m
from runward._core.group.lockstep import Lockstep, Round, decode_row
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.reasons import Why


class CommitQueue:
    """Commits the checkpoints that all ranks have passed, one at a time and in order."""

    def __init__(self, outbox: Outbox, lockstep: Lockstep) -> None:
        self._outbox, self._lockstep = outbox, lockstep
        self.is_busy = False
        self._is_closed = self._has_warned = False
        self._last_ranks: list[int] | None = None

    def advance(self) -> None:
        """Start the next commit, if it is ready. Raises `Disagreement`."""
        if not (self._is_closed or self.is_busy) and (round_ := self._lockstep.paired_round()):
            self._commit(round_)
        self._release()

    def finish(self, manifest: Manifest) -> None:
        self.is_busy = False
        self._lockstep.close_round()
        news = r.CheckpointCommitted(manifest)
        self._outbox.log.apply(news, self._outbox.now)
        self._release()  # Before the news, or the controller may wake first and take their core.
        self._outbox.send(news)

    def close(self, *, has_failed: bool = False) -> None:
        """Start no more commits. If the one under way `has_failed`, it is no longer waited for."""
        self._is_closed, self.is_busy = True, self.is_busy and not has_failed

    def _commit(self, round_: Round) -> None:
        if round_.commit is None:
            shards = tuple(shard for _, shard in sorted(round_.shards.items()))
            index, row = self._outbox.log.next.next_index, decode_row(round_.row)
            round_.commit = m.Commit(index, shards, row, round_.validation)
            if round_.copying:
                self._outbox.do(m.Draft(round_.commit))
        if round_.copying:
            return
        ranks = sorted(round_.shards)
        if self._last_ranks not in (None, ranks) and not self._has_warned:
            self._has_warned = True
            self._outbox.tell(r.Noted(Why.SHARD_RANKS_CHANGED(now=ranks, before=self._last_ranks)))
        self.is_busy, self._last_ranks = True, ranks
        self._outbox.do(round_.commit)

    def _release(self) -> None:
        if self._lockstep.awaiting and (ranks := self._lockstep.release()):
            latest = self._outbox.log.next.latest
            self._outbox.do(m.Reply(ranks, m.Answer(latest=latest.location if latest else None)))
