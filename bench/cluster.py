"""Running programs on the tests' clusters: real Slurm and Ray, in a sandbox with only loopback."""

import subprocess
import sys
from pathlib import Path

from bench.harness import PROGRAMS
from bench.program import Failed, Notes

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from clusters.laptop import Laptop
from clusters.ray import Ray
from clusters.sandbox import Unavailable
from clusters.slurm import Slurm
from clusters.sshd import Sshd

__all__ = ["Laptop", "Ray", "Slurm", "Sshd", "Unavailable", "run_on"]


def run_on(cluster, command, timeout_s, folder=None):
    """Run one of `programs/` to its end, and return its notes."""
    folder = folder or cluster.folder()
    env = command.env | {
        "BENCH_FOLDER": str(folder),
        "RUNWARD_STORAGE": str(folder / "runs"),
        "PYTHONPATH": f"{cluster.env['PYTHONPATH']}:{PROGRAMS}",
    }
    cluster.run("touch", folder / "notes.jsonl")
    try:
        done = cluster.run(*command.argv, cwd=folder, env=env, timeout_s=timeout_s)
    except subprocess.TimeoutExpired:
        raise Failed(f"not done in {timeout_s} s") from None
    if done.returncode:
        raise Failed(f"exit {done.returncode}: {done.stderr[-200:]}")
    return Notes(folder)
