"""Batch jobs: a script or a command, run exactly once on a scheduler."""

from runward.jobs._job import Job
from runward.runs._result import JobFailedError

__all__ = ["Job", "JobFailedError"]
