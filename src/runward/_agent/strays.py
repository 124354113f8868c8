"""Run on each node of a batch job whose agents were lost, to end what they had started."""

from runward._os.processes import kill_marked


def main(token: str) -> None:
    kill_marked(token)
