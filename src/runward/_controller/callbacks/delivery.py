"""A thread for each callback, so that none can hold up the run or another callback."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from runward._controller.callbacks.feed import Feed, feeds_for
from runward._controller.callbacks.news import Listener, News, Stored
from runward._failures.capture import capture
from runward._model.faults import Failure
from runward._model.spec import TrainSpec
from runward._present import failures
from runward._present.reasons import headline
from runward._store import files
from runward._store.code import pickles
from runward._store.code.frozen.opening import note_writes
from runward._store.code.pickling import loads
from runward._store.journal.lease import Lease

POLL_S = 0.1
QUIET_S = 5.0
"""After this long, the wait for a callback at the end of a run is explained."""
STALL_S = 30.0
"""That wait is given up when one call of the callback lasts this long."""

_HARMLESS = "The run is unharmed, and this error won't be shown again."

Warn = Callable[[str], None]
Loader = tuple[str, Callable[[], Listener]]


@contextmanager
def calling_back(lease: Lease, warn: Warn, listeners: Sequence[Listener]) -> Iterator[None]:
    """Surrounds the controller's work. With no `listeners`, the run's stored ones are called."""
    loaders = [_as_it_is(listener) for listener in listeners] or list(_stored(lease, warn))
    if loaders:
        note_writes(_is_in_callback)
    feeds = feeds_for(lease, [name for name, _ in loaders])
    threads = [
        _CallbackThread(name, load, feed, lease, warn)
        for (name, load), feed in zip(loaders, feeds, strict=True)
    ]
    try:
        yield
    finally:
        try:
            for thread in threads:
                thread.finish()
            for thread in threads:
                thread.wait()
        except KeyboardInterrupt:
            pass  # It is meant for the wait. The run's result is still the caller's to have.
        finally:
            for thread in threads:
                thread.dismiss()


def _is_in_callback() -> bool:
    """What a callback writes is the run's own output, and no edit to keep from the workers."""
    return isinstance(threading.current_thread(), _CallbackThread)


def _as_it_is(listener: Listener) -> Loader:
    return listener.name, lambda: listener


def _stored(lease: Lease, warn: Warn) -> Iterator[Loader]:
    if not (training := lease.tree.root.spec.training) or not training.callbacks_code:
        return
    if training.origin.python != pickles.python_version():  # Any Python may abort a run.
        warn(f"the callbacks are left out, as Python {training.origin.python} pickled them")
        return
    try:
        found: list[Stored] = pickles.load(lease.folder, training.callbacks_code)
    except Exception as error:
        warn(f"the callbacks are left out, as their file can't be read: {error}")
        return
    for stored in found:
        if stored.pickled is None:
            warn(f"the callback {stored.name} is left out: it can't be pickled, so needs fit()")
        else:
            yield stored.name, partial(_unpickle, stored.pickled, training)


def _unpickle(pickled: bytes, training: TrainSpec) -> Listener:
    sys.path += [entry for entry in training.origin.sys_path if entry not in sys.path]
    listener: Listener = loads(pickled)
    return listener


class _CallbackThread(threading.Thread):
    """Passes the news from a `Feed` to one callback, on a thread of that callback's own."""

    def __init__(
        self, name: str, load: Callable[[], Listener], feed: Feed, lease: Lease, warn: Warn
    ) -> None:
        super().__init__(name=f"runward-callback-{name}", daemon=True)
        self._subject, self._load, self._warn = f"the callback {name}", load, warn
        self._feed, self._errors = feed, lease.folder.errors
        self._ended = threading.Event()
        self.done = threading.Event()
        """After a `join()` that Ctrl-C cut short, `is_alive()` may be wrong."""
        self._dismissed = False
        self._progressed_at = 0.0
        self._warning_lock = threading.RLock()
        self._told: set[object] = set()
        self.start()

    def finish(self) -> None:
        """The controller has written all that it will."""
        self._progressed_at = time.monotonic()
        self._ended.set()

    def wait(self) -> None:
        """Wait until the callback has heard everything, or one of its calls has stalled."""
        if not self.done.wait(QUIET_S):
            self._say(f"{self._subject} is behind; waiting for it to catch up, or until Ctrl-C")
        while not self.done.is_set():
            if (left_s := self._progressed_at + STALL_S - time.monotonic()) <= 0:
                return
            self.done.wait(left_s)

    def dismiss(self) -> None:
        """A call that is under way can't be stopped, but it is the last."""
        with self._warning_lock:
            if not self.done.is_set():
                self._say(f"{self._subject} is still busy, and won't be called again")
            self._dismissed = True

    def run(self) -> None:
        try:
            self._deliver()
        finally:
            self.done.set()

    def _deliver(self) -> None:
        with self._guard():
            listener = self._load()
            self._feed.wants_reports = listener.wants_reports
            for news in self._news():
                if self._dismissed:
                    return
                with self._guard():
                    listener.hear(news)
                self._progressed_at = time.monotonic()
            listener.leave()

    def _news(self) -> Iterator[News]:
        while True:
            is_last, is_idle = self._ended.is_set(), True
            for news in self._feed.poll():
                is_idle = False
                yield news
            if is_idle and is_last:
                return
            if is_idle:
                self._ended.wait(POLL_S)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """An error is told once for the line that raises it, whatever its message."""
        try:
            yield
        except BaseException as error:
            fault = capture(error)
            if (key := (fault.exception, fault.frames[-1:])) in self._told:
                return
            self._told.add(key)
            with suppress(OSError):
                text = f"=== {self._subject} ===\n{failures.in_full(Failure((fault,)))}\n\n"
                files.append(self._errors, text.encode(errors="replace"))
            if failures.prints_errors():
                self._say(f"{failures.told([fault], self._subject)}\n{_HARMLESS}")
            else:
                self._say(f"{self._subject} {headline(fault)} (see {self._errors})")

    def _say(self, text: str) -> None:
        with self._warning_lock:  # The reporter closes once all are dismissed.
            if not self._dismissed:
                self._warn(text)
