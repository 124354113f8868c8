"""An attempt of an elastic group, which stops to make way for a group of another size."""

from random import Random

from msgspec.structs import replace

from runward._core.group import messages as m
from runward._core.group.attempt import AttemptMachine, Timer
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.reasons import Why
from runward._model.timing import Straggler

RESIZE_WARNING_S = 60.0


class ElasticAttempt(AttemptMachine):
    """`Elasticity` decides on the size. This decides where the workers can stop for it."""

    def __init__(
        self, outbox: Outbox, random: Random, layout: dict[int, int], guests: dict[str, int]
    ) -> None:
        super().__init__(outbox, sum(layout.values()), random, layout, guests)
        self._resizing: r.Resizing | None = None

    def want_resize(self, resizing: r.Resizing | None) -> None:
        """Stop where no work is lost. None takes that back, unless the ranks have been told."""
        if self._is_settled or self._autosave.is_stopping:
            return
        self._resizing, self._autosave.is_resize_wanted = resizing, resizing is not None
        if resizing:
            self._timers.setdefault(Timer.RESIZE, self._outbox.now + RESIZE_WARNING_S)

    def vacate_some(self, vacate: m.Vacate) -> None:
        """Some of the nodes are about to be taken away, but not the lead agent's."""
        if self._is_settled or self._is_lead_vacating:
            return
        if self._vacate is None:  # A scheduler signals only the workers in the job that it ends.
            self._begin_vacating(replace(vacate, sends=vacate.sends or vacate.signal))
        elif vacate.signal is None or vacate.signal != self._vacate.signal:
            until = self._outbox.now + vacate.notice_s
            self._timers[Timer.PREEMPTION] = min(self._timers.get(Timer.PREEMPTION, until), until)

    @property
    def keeps_size(self) -> bool:
        return not self._has_read and Why.RESIZE_WAITS in self._noted

    @property
    def straggler(self) -> Straggler | None:
        return self._timekeeper.straggler

    def has_been_slow_for(self, seconds: float) -> bool:
        slow = self.straggler
        return slow is not None and self._outbox.now - self._started_at - slow.since_s >= seconds

    @property
    def micro_batches(self) -> int:
        return self._autosave.completed[0].micro_batches

    def host_of(self, rank: int) -> str:
        return self._workers[rank].host

    def _expire(self, timer: Timer) -> None:
        if timer is Timer.RESIZE and self._resizing and not self._has_read:
            self._note(Why.RESIZE_WAITS())
        super()._expire(timer)

    def _note_resumable(self) -> None:
        if self._has_read and not self._autosave.completed:
            self._stop_to_resize(has_saved=True)

    def _make_way(self, *, is_at_save: bool) -> None:
        if self._resizing and (is_at_save or self._can_restart_now):
            self._stop_to_resize(has_saved=is_at_save)

    @property
    def _can_restart_now(self) -> bool:
        """Whether the code has yet to begin, or is a script that keeps checkpoints of its own."""
        keeps_own = self._spec.is_script and self._spec.retry.restarts_any_script
        return not self._has_met or (keeps_own and not self._has_read)

    def _stop_to_resize(self, *, has_saved: bool) -> None:
        is_ending = self._root_cause.faults or self._lockstep.returned or self._warning.has_come
        if self._resizing and not (is_ending or self._is_settled or self._is_stop_wanted):
            self._has_saved_to_stop, self.restart_in_s = has_saved, 0.0
            self._outbox.tell(self._resizing)
            self._stop(self._spec.grace_s)
