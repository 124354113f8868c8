"""Where a run is attacked, and with what.

A site's `deck` has so many cards of each fault. A fault is one blow, or several at once, joined by
" + ". A blow kills the process that it names, stops it for a while ("stopped rank"), races several
commands against each other, or is one of the site's `upsets`.

"everything" is all that runward started, and spares the workers' strays for the next controller, or
the batch job's script, to find. On Ray nothing would be left to, so they go too: "every process".
"""

import json
import subprocess

from chaos.subject import agents_among, children
from runward import backends


class Local:
    name = backend = "local"
    faults = 10_000
    deck = {  # The last five cost an `import torch`, and so ten times as long as the others.
        "rank": 100,
        "validation": 30,
        "stopped rank": 30,
        "stopped controller": 20,
        "stopped agent": 4,
        "stopped controller + rank": 6,
        "racing commands": 3,
        "fork server": 2,
        "agent": 2,
        "controller": 2,
        "everything": 1,
    }
    step_s = 0.0
    start_up_s = 2.0
    """About how long it takes to replace an agent."""
    is_cluster = outlives_controller = False
    upsets = {}
    """Each takes a `Random`, and returns whether it happened. It is over when it returns."""

    def agents(self, subject):
        return children(subject.controller)

    def reservations(self):
        """What the cluster itself says that the run holds, or has asked for."""
        return []


class _Cluster(Local):
    """Two nodes, with two ranks on the first. Validations have agents of their own.

    `line` leads out of the sandbox: see `chaos.sandboxed`.
    """

    step_s = 0.09
    start_up_s = 4.0
    is_cluster = True

    def __init__(self, line):
        self._line = line

    def agents(self, subject):
        return agents_among(subject.others())

    def _take_node_down(self, random):
        return self._ask("hold", random.uniform(0, 2), "node_down", random.choice(["n1", "n2"]))

    def _ask(self, *request):
        print(json.dumps(request), file=self._line, flush=True)
        return json.loads(self._line.readline())


class Slurm(_Cluster):
    name = "slurm"
    backend = backends.Cluster(  # The driver is the one to resume. `chaos.laptop` has jobs do it.
        "slurm",
        workers_per_node=2,
        poll_interval_s=0.5,
        backoff_s=0.2,
        grace_period_s=1,
        controllers_in_jobs=False,
    )
    deck = {
        "rank": 10,
        "stopped rank": 3,
        "stopped controller": 2,
        "stopped lead agent": 1,
        "stopped follower agent": 1,
        "racing commands": 2,
        "validation": 4,
        "fork server": 1,
        "lead agent": 1,
        "follower agent": 1,
        "agent": 1,
        "controller": 3,
        "controller + rank": 1,
        "controller + follower agent": 1,
        "everything": 1,
        "node down": 1,
        "preemption": 1,
        "requeue": 1,
        "time limit": 1,
        "scheduler outage": 1,
        "lead agent + scheduler stall": 1,
    }
    faults = 200
    outlives_controller = True

    @property
    def upsets(self):
        return {
            "node down": self._take_node_down,
            "preemption": lambda _: self._preempt(),
            "requeue": lambda _: self._to_training("scontrol requeue"),
            "time limit": lambda _: self._to_training("scancel --batch --signal=USR1"),
            "scheduler outage": lambda r: self._ask("hold", r.uniform(1, 7), "controller_stopped"),
            "scheduler stall": lambda r: self._ask("hold", r.uniform(5, 8), "controller_stalled"),
        }

    def reservations(self):
        return _shell("squeue -h -p main -o '%i %j %T'", check=True).stdout.splitlines()

    def _training(self):
        """The id of the running job that has both nodes, if there is one."""
        jobs = map(str.split, _shell("squeue -h -p main -t RUNNING -o '%i %D'").stdout.splitlines())
        return next((job for job, nodes in jobs if nodes == "2"), None)

    def _to_training(self, command):
        return (job := self._training()) and _shell(f"{command} {job}").returncode == 0

    def _preempt(self):
        intrude = "sbatch -p urgent -N 2 --exclusive -o /dev/null --wrap true"
        return self._training() and _shell(intrude, check=True)


class Ray(_Cluster):
    name = "ray"
    backend = backends.Ray(workers_per_node=2, grace_period_s=1)
    deck = {
        "rank": 3,
        "validation": 1,
        "fork server": 2,
        "lead agent": 2,
        "follower agent": 2,
        "agent": 1,
        "actor": 3,
        "controller": 3,
        "every process": 1,
        "node down": 2,
    }
    faults = sum(deck.values())

    @property
    def upsets(self):
        return {"node down": self._take_node_down}

    def reservations(self):
        return self._ask("in_use")["placement_groups"]


SITES = {site.name: site for site in (Local, Slurm, Ray)}


def _shell(command, *, check=False):
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=check)
