"""Starting a controller in a process of its own."""

import os
import subprocess

import msgspec

from runward._backends.registry import backend_class
from runward._model import errors
from runward._os.processes import python_command
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot


def start_controller(intent: Intent) -> None:
    """Returns once it holds the run. The run's code must have been saved."""
    started = subprocess.run(
        python_command("runward._controller.main"),
        input=msgspec.json.encode(intent),
        capture_output=True,
        env=os.environ | _environment_for(intent),
        start_new_session=True,
    )
    kind, _, message = started.stdout.decode().partition("\n")
    if kind != "held":
        error = getattr(errors, kind, errors.RunwardError)
        raise error(message or f"the controller did not start:\n{started.stderr.decode()}")


def _environment_for(intent: Intent) -> dict[str, str]:
    training = (intent.spec or Snapshot.read(intent.folder).run.spec).training
    return backend_class(training.backend["type"]).controller_environment() if training else {}
