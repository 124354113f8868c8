"""Keeping the last completed step in memory, and giving it up for a rescue.

The rescue runs on a thread of its own, so it doesn't matter whether the user's code has raised or
is stuck in a collective. From the moment that steps are offered, no optimizer makes another.
"""

import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runward._core.group import messages as m
from runward._model.checkpoints import SaveKind, StateSave
from runward._model.reports import Row
from runward._worker.session import Session
from runward.train._state import files
from runward.train._state.captures import SMALL_BYTES, Capture
from runward.train._state.progress import Progress

MAX_SENT_BYTES = 1024**2
"""A larger part that differs between ranks is not sent after each step."""


def affordable_bytes(step_s: float) -> float:
    """How much can be copied after each step: what takes about 1% of it, at 4 GB a second."""
    return min(max(4 * 1024**2, step_s * 40e6), 256 * 1024**2)


class Held(NamedTuple):
    """The whole state between two steps."""

    progress: Progress
    row: Row
    captures: dict[str, Capture]

    @property
    def is_copy(self) -> bool:
        return all(capture.is_copy for capture in self.captures.values())

    def small_parts(self, differing: tuple[str, ...]) -> dict[str, bytes]:
        return {
            name: capture.whole()
            for name, capture in self.captures.items()
            if capture.size <= (MAX_SENT_BYTES if name in differing else SMALL_BYTES)
        }


class Holder:
    """Holds the last step that all ranks have finished, and one more until they all have."""

    def __init__(self, session: Session, models: list[str]) -> None:
        self._session, self._models = session, models
        self._lock = threading.Lock()
        self.held: list[Held] = []
        self._is_frozen = self.is_idle = False

    def add(self, held: Held, announce: Callable[[], None]) -> None:
        with self._lock:
            if not self._is_frozen:
                self.held = [*self.held, held]
                announce()
                return
        self._session.ask()

    def keep_last(self, count: int) -> None:
        with self._lock:
            if not self._is_frozen:
                self.held = self.held[-count:] if count else []

    def before_update(self) -> None:
        """An optimizer is about to write to tensors that are only referred to."""
        with self._lock:
            if not self._is_frozen:
                self.held = [held for held in self.held if held.is_copy]
                return
        self._session.ask()

    def answer(self, order: m.AskOffer | m.WriteRescue) -> None:
        session = self._session
        if isinstance(order, m.AskOffer):
            session.link.send(m.Offer(session.rank, self._offer()))
            return
        try:
            held = next(held for held in self.held if held.progress.step == order.step)
            session.save(held.row, lambda folder: self._write(held, order, folder), is_rescue=True)
        except Exception:  # Another rank may succeed, and the lead agent tells if none does.
            session.link.send(m.Offer(session.rank, ()))

    def _offer(self) -> tuple[int, ...]:
        """A rank that is updating its weights may yet finish the step."""
        while True:
            is_stuck = self.is_idle or self._session.is_waiting
            with self._lock:
                whole = tuple(held.progress.step for held in self.held if _is_whole(held))
                if whole or is_stuck:
                    self._is_frozen = True
                    return whole
            time.sleep(0.005)

    def _write(self, held: Held, order: m.WriteRescue, folder: Path) -> StateSave:
        progress = held.progress
        for name, by_rank in order.parts.items():
            for rank, sent in by_rank.items():
                tree = held.captures[name].tree() if sent is None else pickle.loads(sent)
                progress.is_finite &= name not in self._models or files.are_finite(tree)
                files.write_part(folder, name, rank, tree)
        if not _is_whole(held):
            raise RuntimeError("the state changed while it was written")
        progress.write(folder)
        return StateSave(SaveKind.AUTOMATIC, order.step, order.is_suspect or not progress.is_finite)


def _is_whole(held: Held) -> bool:
    return all(capture.is_unchanged() for capture in held.captures.values())
