"""`python -m chaos`: kill a run's processes, upset its cluster, and check that nothing is lost."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from chaos.campaign import campaign
from chaos.sites import SITES, Local


def parse():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SITE", help=f"any of {', '.join(SITES)}")
    usual = ", ".join(f"{name} {site.faults}" for name, site in SITES.items())
    parser.add_argument("--faults", type=int, metavar="N", help=f"on each (default: {usual})")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SITES]:
        parser.error(f"there is no site {unknown[0]!r}: choose from {', '.join(SITES)}")
    return options


def survives(name, faults, seed):
    """The folder of a campaign that fails is kept."""
    home = Path(tempfile.mkdtemp(prefix="runward-chaos-"))
    if name == Local.name:
        survived = campaign(Local(), home, faults, seed)
    else:
        from chaos.sandboxed import campaign_on

        survived = campaign_on(name, home, faults, seed)
    if survived:
        shutil.rmtree(home)
    return survived


def main():
    options = parse()
    outcomes = [
        survives(name, options.faults or SITES[name].faults, options.seed)
        for name in options.names or SITES
    ]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
