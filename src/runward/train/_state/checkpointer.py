"""What happens to a run's parts between two steps: they are held, and now and then saved."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from runward._core.group import messages as m
from runward._model.checkpoints import SaveKind, ValidationRequest
from runward._worker.session import Session
from runward._worker.staging import Upload
from runward.train._state import parts, saving
from runward.train._state.group import Group
from runward.train._state.holding import MAX_SENT_BYTES, Held, Holder, affordable_bytes
from runward.train._state.progress import Progress
from runward.train._state.stopwatch import Stopwatch

MAX_HOLDING_S, MAX_HOLDING_SHARE = 0.02, 0.1
"""Holding stops if it takes longer than both of these, three steps in a row."""


class Checkpointer:
    """One worker's side of the saves and rescues that the lead agent decides on."""

    def __init__(
        self,
        session: Session,
        group: Group,
        found: dict[str, parts.Part],
        save_every: float | None,
        stopwatch: Stopwatch,
    ) -> None:
        """`save_every` is a whole number of steps, or a float of seconds."""
        self._session, self._group, self._parts = session, group, found
        self._stopwatch = stopwatch
        self._every_steps = save_every if isinstance(save_every, int) else 0
        self._period_s = float("inf") if self._every_steps else save_every
        self._models = [name for name, part in found.items() if isinstance(part, parts.Module)]
        self.holder, self._background = Holder(session, self._models), saving.Background(session)
        self.is_replicated: Callable[[parts.Part], bool] = lambda _: False
        self.saved_step, self._lacks_whole_weights = 0, False
        self._next = m.NextStep(holds=self._can_hold())
        self.micro_batches = self._announce_at = self._size = self._slow_steps = 0
        self._stepped_at = time.monotonic()
        self._reported: tuple[object, bool] | None = None
        """The state as it was last reported, and whether the run would go on from that."""

    def between_steps(self, progress: Progress, *, has_left: bool = False) -> None:
        """Every rank calls this at the same places. It may never return, after a warning."""
        step, wants_save = progress.step, self._was_report_no_save(progress)
        is_due = has_left or (self._every_steps and step % self._every_steps == 0)
        wants_save |= bool(is_due and step > self.saved_step)
        wants_save |= has_left and (progress.is_left or self._lacks_whole_weights)
        is_urgent = wants_save or has_left or self._reported or self._session.is_last_step
        if step < self._announce_at and not is_urgent:
            return
        self._reported = None
        self._next = self._announce(progress, wants_save, has_left)
        self._announce_at = step + self._next.unannounced + 1
        self.holder.keep_last(1 if self._next.holds else 0)
        progress.is_left &= not self._next.is_warned  # The code may have left to save and exit.
        if self._next.saves:
            with self._stopwatch.saving():
                self._background.wait()
                self._save(self._take(), progress, self._session.reports, gathers=has_left)
        if has_left:
            self._background.wait()
            self.holder.keep_last(0)
        if self._next.stops:
            self._session.ask()

    def report(
        self,
        progress: Progress,
        metrics: Mapping[str, Any],
        validation: ValidationRequest | None,
        is_in_step: bool,
    ) -> None:
        """The run goes on from this checkpoint only once reports are known to end their steps."""
        session, is_resumable = self._session, is_in_step and bool(progress.reports_end_steps)
        self._background.wait()
        if is_in_step and not is_resumable:
            self._save_held()
        taken, folder = self._take(), session.state_folder()
        own = saving.Files(self._group, taken, progress, self._models, gathers=True)
        try:
            state = own.write(folder, SaveKind.REPORTED if is_resumable else SaveKind.ASIDE)
        except (OSError, RuntimeError) as error:
            session.ask(session.unwritten(error))
            raise
        upload = Upload(str(folder), None, True, False, False, state) if state else None
        session.report(metrics, upload, validation)
        if upload is None:
            session.latest()  # This waits for the commit.
        if is_in_step:
            self._reported = self._witness(taken, progress), is_resumable
        self.saved_step = progress.step if is_resumable else self.saved_step

    def wait(self) -> None:
        self._background.wait()

    def _was_report_no_save(self, progress: Progress) -> bool:
        """Whether the last report's checkpoint can't stand for the end of its step."""
        if self._reported is None:
            return False
        then, is_resumable = self._reported
        is_same = all(self._group.gather(then == self._witness(self._take(), progress)))
        progress.reports_end_steps = is_same and progress.reports_end_steps is not False
        return not (is_same and is_resumable)

    def _witness(self, taken: saving.Taken, progress: Progress) -> object:
        return taken.witness(), progress.step, self._session.reports

    def _announce(self, progress: Progress, wants_save: bool, has_left: bool) -> m.NextStep:
        session, is_new = self._session, progress.step > self.saved_step
        with self._stopwatch.saving():
            held = self._hold(progress) if self._next.holds and is_new else None
        if is_new and not (held or self._size):
            self._size = self._take().size
        is_shared = held is not None and session.size > 1
        stepped = m.Stepped(
            session.rank,
            progress.step,
            self._size,
            self._period_s,
            wants_save,
            has_left,
            self._next.holds and self._slow_steps < 3,
            {name: capture.digest for name, capture in held.captures.items()} if held else {},
            held.small_parts(self._next.differing) if held and is_shared else {},
            *self._stopwatch.take(),
            self.micro_batches,
        )
        messages: list[m.FromWorker] = [*session.warnings.news, stepped]
        if held:
            self.holder.add(held, lambda: session.link.send(*messages))
        answer = (session.ask() if held else session.ask(*messages)).next_step
        assert answer is not None
        self._stepped_at = time.monotonic()
        for name in answer.differing if held else ():
            if held and held.captures[name].size > MAX_SENT_BYTES:
                self._tell_of_no_rescue(f"the part {name!r} is large and differs between ranks")
        return answer

    def _hold(self, progress: Progress) -> Held:
        step_s, began = time.monotonic() - self._stepped_at, time.thread_time()
        taken = saving.take(self._parts, lambda _: True)
        self._size = taken.size
        for capture in taken.captures.values():
            capture.copy(bulk=self._size <= affordable_bytes(step_s))
        is_slow = time.thread_time() - began > max(MAX_HOLDING_S, MAX_HOLDING_SHARE * step_s)
        self._slow_steps = self._slow_steps + 1 if is_slow else 0
        if self._slow_steps >= 3:
            self._tell_of_no_rescue("its parts take too long to copy after every step")
        return Held(progress.copy(), self._session.row(self._session.reports, {}), taken.captures)

    def _take(self) -> saving.Taken:
        return saving.take(self._parts, self.is_replicated)

    def _save(self, taken: saving.Taken, progress: Progress, reports: int, gathers: bool) -> None:
        own = saving.Files(self._group, taken, progress.copy(), self._models, gathers=gathers)
        self._background.start(own, self._session.row(reports, {}))
        self.saved_step = progress.step
        self._lacks_whole_weights = bool(taken.shards) and not gathers

    def _save_held(self) -> None:
        """Save the last completed step, if it is at hand, as the report's own save may not do."""
        held = next((held for held in self.holder.held if held.is_copy), None)
        is_useful = held is not None and held.progress.step > self.saved_step
        if all(self._group.gather(is_useful)) and held:
            self._save(saving.Taken(held.captures, {}), held.progress, held.row.report, False)
            self._background.wait()

    def _can_hold(self) -> bool:
        parameters = (each for part in self._parts.values() for each in parts.parameters_of(part))
        if any(part.is_sharded for part in self._parts.values()):
            self._tell_of_no_rescue("it is sharded")
        elif not all(each.is_cpu for each in parameters) or _uses_nccl():
            self._tell_of_no_rescue("it is on GPUs")
        else:
            return True
        return False

    def _tell_of_no_rescue(self, reason: str) -> None:
        self._group.tell(f"State can't be rescued after a fault, as {reason}: periodic saves apply")


def _uses_nccl() -> bool:
    return dist.is_initialized() and torch.cuda.is_initialized() and "nccl" in dist.get_backend()
