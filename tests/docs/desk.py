"""Where a reader would run some code: on this machine, or on the cluster that the code names."""

import re
import sys
from pathlib import Path

from clusters.fixtures import WITH_RAY
from workplace import Workplace

_RAY = re.compile(r"""--on[ =]ray\b|["']ray["']|\bRay\(|^\s*(import|from) ray\b""", re.MULTILINE)
_SLURM = re.compile(r"""--on[ =]slurm\b|(backend=|Cluster\()["']?slurm\b|^sbatch""", re.MULTILINE)
_SSH = re.compile(r"""--on[ =]lab\b|backend=["']lab["']""")
_FIXED_PORT = re.compile(r"^(runward dashboard|tensorboard)\b", re.MULTILINE)


def marks_for(code):
    return [WITH_RAY] if _RAY.search(code) else []


def desk_for(code, request):
    fixture = request.getfixturevalue
    sandbox = None
    if _RAY.search(code):
        sandbox = fixture("ray_cluster")
    elif _SSH.search(code):
        sandbox = fixture("sshd").sandbox
    elif _SLURM.search(code):
        sandbox = fixture("slurm")
    elif _FIXED_PORT.search(code) or "s3://" in code:
        sandbox = fixture("sandbox")
    desk = Workplace(fixture("lab"), sandbox, None)
    desk.env["PATH"] = f"{Path(sys.executable).parent}:{desk.env['PATH']}"
    if "s3://" in code:
        desk.env |= fixture("s3_in")(sandbox).env
    return desk
