"""Print a Markdown table of runward's figures. Exits 1 if a target is missed or not measured."""

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import platform
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from bench import suites, table
from bench.harness import Bench, compile_bytecode

NAMES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--no-peers", action="store_true", help="only runward and the baselines")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    parser.add_argument("--dir", help="where runs are stored; its disk sets the cost of fsync")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux")
    return options


def setting():
    versions = [f"Python {platform.python_version()}"]
    for package in ("runward", "torch", "ray", "optuna", "submitit", "hyperqueue", "torchft"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    machine = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return f"{machine}, load {os.getloadavg()[0]:.1f} at the start; {', '.join(versions)}."


def main():
    options = parse()
    print(setting())
    if options.quick:
        print("Sizes are cut by --quick, so these figures prove nothing.")
    compile_bytecode()
    print(f"\n{table.HEADER}", flush=True)
    missed = False
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.dir) as scratch:
        bench = Bench(Path(scratch).resolve(), quick=options.quick, peers=not options.no_peers)
        for name in options.names or NAMES:
            for row in importlib.import_module(f"bench.suites.{name}").measure(bench):
                print(row, flush=True)
                missed |= row.verdict == table.MISSED
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
