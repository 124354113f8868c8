"""The bridge between threads and an event loop, for work that would block the loop."""

import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    import asyncio  # Workers and readers use threads too, and must start quickly.

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThread(Executor):
    """Makes calls in order, `count` at a time. Unlike a thread pool, it never delays an exit."""

    def __init__(self, count: int = 1) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._work, name="runward-worker-thread", daemon=True).start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        return future

    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "asyncio.Future[T]":
        """Queue the call now. Its result is awaited on the running loop."""
        import asyncio

        return asyncio.wrap_future(self.submit(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The thread ends after the calls that are queued. Nothing waits for it."""
        self._calls.put(None)

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
        self.shutdown()  # The next thread ends too.


def in_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "asyncio.Future[T]":
    with DaemonThread() as thread:
        return thread.run(fn, *args, **kwargs)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine, whether or not this thread has an event loop, as a notebook's does."""
    import asyncio

    with DaemonThread() as thread:
        return thread.submit(asyncio.run, work).result()


def on_loop(
    callback: Callable[P, object], loop: "asyncio.AbstractEventLoop | None" = None
) -> Callable[P, None]:
    """A function that any thread may call. Once the loop has closed, it does nothing."""
    import asyncio

    target = loop or asyncio.get_running_loop()

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        with suppress(RuntimeError):
            target.call_soon_threadsafe(partial(callback, *args, **kwargs))

    return call
