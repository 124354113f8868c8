"""A campaign on one of the tests' clusters.

The driver runs inside the sandbox as its ordinary user, so it sees the run and its pids just as
that user would. For what only an administrator can do, it has a line to this process outside.
"""

import compileall
import json
import os
import shutil
import socket
import sys
import time

from chaos.subject import REPOSITORY

sys.path.append(str(REPOSITORY / "tests"))

from clusters.ray import Ray
from clusters.sandbox import UID, Unavailable
from clusters.slurm import Slurm

CLUSTERS = {"slurm": Slurm, "ray": Ray}


def campaign_on(name, home, faults, seed, module="chaos.campaign"):
    """Returns whether `module`, which is run in the sandbox, has found nothing."""
    compileall.compile_dir(REPOSITORY / "src", quiet=2)  # The sandbox's user can't write bytecode.
    try:
        with CLUSTERS[name]() as cluster:
            os.chown(home, UID, UID)
            try:
                return _attend(cluster, module, name, home, str(faults), str(seed)) == 0
            finally:
                for log in cluster.root.glob("*.log"):
                    shutil.copy(log, home)
    except Unavailable as reason:
        print(f"{name}: skipped: {reason}", flush=True)
        return True


def _attend(cluster, module, *arguments):
    ours, theirs = socket.socketpair()
    with theirs:
        argv = (sys.executable, "-m", module, *arguments, str(theirs.fileno()))
        driver = cluster.popen(*argv, cwd=REPOSITORY, pass_fds=[theirs.fileno()])
    with ours, ours.makefile() as requests:
        for request in requests:
            ours.sendall(json.dumps(_answer(cluster, *json.loads(request))).encode() + b"\n")
    return driver.wait()


def _answer(cluster, *request):
    match request:
        case ["in_use"]:
            return cluster.in_use()
        case ["hold", seconds, condition, *arguments]:
            with getattr(cluster, condition)(*arguments):
                time.sleep(seconds)
            return True
