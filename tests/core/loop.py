"""An asyncio event loop with no selector, whose time and turns are a simulation's to give."""

import asyncio
import math
from collections import deque


class SteppedLoop(asyncio.AbstractEventLoop):
    """Runs callbacks only inside `turn`. Its time is `clock.now`."""

    def __init__(self, clock):
        self._clock, self._ready, self._timers, self._tasks = clock, deque(), {}, []

    @property
    def deadline(self):
        return min((timer.when() for timer in self._timers.values()), default=math.inf)

    @property
    def is_ready(self):
        return bool(self._ready or (self._timers and self.deadline <= self._clock.now))

    def turn(self):
        """Run the callbacks that are due, but not those that they schedule."""
        if self._timers:
            due = [timer for timer in self._timers.values() if timer.when() <= self._clock.now]
            self._ready += [self._timers.pop(id(timer)) for timer in sorted(due)]
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self._ready)):
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()
        finally:
            asyncio._set_running_loop(None)

    def cancel_all(self):
        for task in self._tasks:
            task.cancel()
        while self._ready:
            self.turn()
        assert all(task.done() for task in self._tasks), "a task has outlived its cancellation"

    def abandon(self):
        """As when its process dies: nothing more runs."""
        self._ready.clear()
        self._timers.clear()
        for task in self._tasks:
            task._log_destroy_pending = False
            task.get_coro().close()
            _ = task.done() and (task.cancelled() or task.exception())

    # What asyncio's tasks, futures and timeouts ask of a loop.

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        self._timers[id(timer)] = timer
        return timer

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle):
        self._timers.pop(id(handle), None)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self._tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        raise context.get("exception") or AssertionError(context["message"])
