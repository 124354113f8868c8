"""Slurm's compressed lists of hosts."""

import re
from collections.abc import Iterator
from itertools import product


def expand(hostlist: str) -> tuple[str, ...]:
    """'a[08-10,12],b' is a08, a09, a10, a12 and b."""
    if hostlist in ("(null)", "None assigned", "n/a"):
        return ()
    hosts: list[str] = []
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = (_numbers(part) if index % 2 else [part] for index, part in enumerate(parts))
        hosts += map("".join, product(*choices))
    return tuple(hosts)


def _numbers(spans: str) -> Iterator[str]:
    for span in spans.split(","):
        first, _, last = span.partition("-")
        if first.isdecimal() and last.isdecimal():
            yield from (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
        else:
            yield span
