"""`python -m chaos`: upset a run's processes, cluster and disk, and check that nothing is lost."""

import argparse
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from chaos import crashes, elastic, laptop, maps, state
from chaos.campaign import campaign
from chaos.sites import SITES, Local
from tests.core.maps import simulate_map
from tests.core.simulation import simulate

SIZES = {
    "simulation": 100_000,
    "map-simulation": 20_000,
    "crashes": None,
    "state": 1000,
    "elastic": 300,
    "laptop": 200,
    **{name: site.faults for name, site in SITES.items()},
    **{f"map-{name}": site.faults for name, site in maps.SITES.items()},
}


def parse():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=f"any of {', '.join(SIZES)}")
    usual = ", ".join(f"{name} {size or 'all'}" for name, size in SIZES.items())
    parser.add_argument(
        "--faults", type=int, metavar="N", help=f"or seeds, in each (default: {usual})"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SIZES]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(SIZES)}")
    return options


def simulations_hold(name, simulate, count, first):
    started = time.monotonic()
    for seed in range(first, first + count):
        try:
            simulate(seed)
        except BaseException:
            replay = f"python -m chaos {name} --faults 1 --seed {seed}"
            print(f"{name}: seed {seed} FAILED. To replay it: {replay}", file=sys.stderr)
            raise
    print(f"{name}: {count} seeds from {first} hold ({time.monotonic() - started:.0f} s)")
    return True


def crashes_are_survived(most, seed):
    reports = {
        subject: crashes.report_on(subject, most, most, seed) for subject in crashes.SUBJECTS
    }
    for subject, report in reports.items():
        counts = (f"{count} {name}" for name, count in report.items() if isinstance(count, int))
        print(f"crashes, {subject}: {', '.join(counts)}", flush=True)
    return not any(report["violations"] for report in reports.values())


def survives(name, faults, seed):
    """The folder of a campaign that fails is kept."""
    others = {
        "simulation": partial(simulations_hold, name, simulate),
        "map-simulation": partial(simulations_hold, name, simulate_map),
        "crashes": crashes_are_survived,
        "state": state.campaign,
        "elastic": elastic.campaign,
        "laptop": laptop.campaign,
    }
    if name in others:
        return others[name](faults, seed)
    home = Path(tempfile.mkdtemp(prefix="runward-chaos-"))
    site, is_map = name.removeprefix("map-"), name.startswith("map-")
    if site == Local.name and is_map:
        survived = maps.campaign(maps.Local(), home, faults, seed)
    elif site == Local.name:
        survived = campaign(Local(), home, faults, seed)
    else:
        from chaos.sandboxed import campaign_on

        survived = campaign_on(
            site, home, faults, seed, "chaos.maps" if is_map else "chaos.campaign"
        )
    if survived:
        shutil.rmtree(home)
    return survived


def main():
    options = parse()
    outcomes = [
        survives(name, options.faults or SIZES[name], options.seed)
        for name in options.names or SIZES
    ]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
