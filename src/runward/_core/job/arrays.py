"""The tasks of a Slurm array, over all of a job's attempts."""

from collections.abc import Sequence

from runward._core.history import Attempt
from runward._core.task_queue import positions, ranges_of
from runward._model.tasks import Ranges


def exit_statuses(attempts: Sequence[Attempt]) -> dict[int, int | None]:
    """How each task that has begun last ended. None if it has not, or was cut short."""
    found: dict[int, int | None] = {}
    for tasks in (each.job.tasks for each in attempts if each.job and each.job.tasks):
        for status, ranges in (
            (None, tasks.unfinished),
            (0, tasks.succeeded),
            *tasks.failed.items(),
        ):
            found |= dict.fromkeys(positions(ranges), status)
    return dict(sorted(found.items()))


def succeeded(attempts: Sequence[Attempt]) -> Ranges:
    return ranges_of(task for task, status in exit_statuses(attempts).items() if status == 0)
