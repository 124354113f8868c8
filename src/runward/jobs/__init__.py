"""Batch jobs and maps: a script run exactly once on a scheduler, or a function over many items."""

from runward.jobs._job import Job
from runward.jobs._map import Map, MapFailedError
from runward.runs._result import JobFailedError
from runward.runs._values import TaskError, Values

__all__ = ["Job", "JobFailedError", "Map", "MapFailedError", "TaskError", "Values"]
