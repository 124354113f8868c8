"""Kills the processes that a batch job's lost agents left. Queued job scripts name this module."""

from runward._os.processes import kill_marked


def main(token: str) -> None:
    kill_marked(token)
