"""Callbacks that these tests share. Detached controllers import it."""

import json
import threading
from pathlib import Path

from runward import train


class Recorder(train.UserCallback):
    """Remembers each call, as the hook's subject, its context and its other arguments."""

    def __init__(self):
        self.calls = []

    def note(self, hook, context, *arguments):
        self.calls.append((hook, context, *arguments))

    def of(self, hook):
        return [call[1:] for call in self.calls if call[0] == hook]

    @property
    def story(self):
        return [word(*call) for call in self.calls]

    def after_report(self, run_context, metrics, checkpoint):
        self.note("report", run_context, metrics, checkpoint)

    def after_validation(self, run_context, metrics, checkpoint, error):
        self.note("validation", run_context, metrics, checkpoint, error)

    def after_exception(self, run_context, worker_exceptions):
        self.note("exception", run_context, worker_exceptions)

    def after_status_change(self, run_context, status, detail):
        self.note("status", run_context, status, detail)


def word(hook, context, first, *_):
    """'RUNNING', 'report 2.1' for attempt 2's report 1, or 'exception 1' for attempt 1's."""
    if hook == "status":
        return first
    return f"{hook} {context.attempt}" + (f".{context.report}" if context.report else "")


class Diarist(Recorder):
    """Writes its story to a file in the run's folder, for a test in another process to read."""

    def note(self, hook, context, *arguments):
        with Path(context.path, "diary").open("a") as file:
            file.write(json.dumps(word(hook, context, *arguments)) + "\n")


def diary(run):
    path = Path(run.path, "diary")
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


class Unpicklable(Recorder):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
