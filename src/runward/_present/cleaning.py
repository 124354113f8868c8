"""Wording what a clean-up is about to delete."""

from runward._model.cleaning import Extent
from runward._values.words import counted, size


def row_of(extent: Extent) -> list[str]:
    """What goes, and the space that it frees."""
    checkpoints = counted(extent.count, "checkpoint")
    what = {
        "run": f"the run, with {checkpoints}" if extent.count else "the run",
        "checkpoints": checkpoints,
        "mirror": "its mirror, as the run has gone from its host",
        "remains": "what a killed rm has left",
        "copies": f"the project files of {counted(extent.count, 'deleted run')}",
    }[extent.what]
    more = f", and {extent.at_url} at its URL" if extent.at_url else ""
    return [what, size(extent.freed_bytes) + more]


def warning_of(name: str, extent: Extent) -> str | None:
    return extent.foreign_url and (
        f"warning: {extent.foreign_url} is not marked as {name}'s, so nothing is deleted there. "
        "A copy of a run's folder doesn't own its URL. If the checkpoints are on another server, "
        "first set the environment as it was for the run"
    )
