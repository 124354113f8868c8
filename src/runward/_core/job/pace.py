"""How often a job is looked at. Its files are cheap to read, and its scheduler is not."""

FIRST_QUERY_S = 2.0
"""Slurm takes a second to settle on the reason why a new job waits."""

MAX_QUERY_GAP_S = 120.0


def query_gap_s(least_s: float, age_s: float, hurried_s: float | None, *, alone: bool) -> float:
    """The time between status queries, which serve all the jobs on a cluster at once.

    `hurried_s` is how long the job has been expected to leave the queue. Only a job that is alone
    may then go below `least_s`, so that many jobs never cause more queries than one.
    """
    if hurried_s is None:
        return max(least_s, min(age_s / 10, MAX_QUERY_GAP_S))
    return max(0.2 if alone else least_s, min(hurried_s / 2, MAX_QUERY_GAP_S))


def look_gap_s(age_s: float, jobs: int, *, remote: bool) -> float:
    """The time between looks at one job's files. Over SSH, each look is a session."""
    if remote:
        return max(min(0.5 + age_s / 20, 15.0), jobs / 2)
    return min(max(0.1, age_s / 50, jobs / 200), 2.0)
