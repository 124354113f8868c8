"""The backends by name. A package adds one with an entry point in the group `runward._backends`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from runward._model.errors import UsageError

if TYPE_CHECKING:
    from runward._backends.base import Backend

BACKENDS = {
    "local": "runward._backends.local:LocalBackend",
    "batch": "runward._backends.batch.backend:BatchBackend",
    "ray": "runward._backends.ray.backend:RayBackend",
}


def backend_class(name: str) -> "type[Backend]":
    if (path := BACKENDS.get(name) or installed(name)) is None:
        raise UsageError(f"the run's backend, {name!r}, is not installed here")
    backend: type[Backend] = resolve_name(path)
    return backend


def installed(name: str) -> str | None:
    from importlib.metadata import entry_points  # The scan reads every package's metadata.

    return next((entry.value for entry in entry_points(group="runward._backends", name=name)), None)
