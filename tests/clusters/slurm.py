"""Slurm with two nodes, n1 and n2, each with 8 CPUs, 8000 MB and 2 pretend GPUs.

Partitions: `main` (the default, up to 60 min) and `urgent` (10 min; preempts `main`).
With accounting, the user's account is `lab`, and the QOSs are `normal`, `short` (5 min a job) and
`onejob` (one job in the queue).
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from clusters.cgroups import own_cgroup
from clusters.sandbox import USER, Sandbox, Unavailable, require
from support import eventually

NODES = ("n1", "n2")

_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.sock,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc

# Believe the sizes below, whatever this machine has.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=8000 Gres=gpu:fake:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 Features=fast
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 Features=slow

PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=n[1-2] MaxTime=60 PriorityTier=1 Default=YES
PartitionName=urgent Nodes=n[1-2] MaxTime=10 PriorityTier=2 PreemptMode=OFF

# Hurry.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
MessageTimeout=5
KillWait=2
"""

_ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={root}/munge.sock
AccountingStorageEnforce=associations,limits,qos
"""

_SLURMDBD_CONF = """\
AuthInfo=socket={root}/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile=/run/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""

_CGROUP_CONF = """\
CgroupPlugin=cgroup/v1
CgroupMountpoint={root}/cgroup
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
"""


class Slurm(Sandbox):
    """`settings` are further lines for slurm.conf, such as "MinJobAge=2".

    With `tracks_by_cgroup`, as at most sites, a signal reaches only what Slurm itself started.
    """

    programs = ("munged", "slurmctld", "slurmd", "sbatch")

    def __init__(
        self, *, accounting: bool = True, settings: str = "", tracks_by_cgroup: bool = False
    ) -> None:
        super().__init__()
        self._accounting = accounting
        self._settings = settings
        self._controllers = ("memory", "freezer") if tracks_by_cgroup else ("memory",)

    @property
    def limits_memory(self) -> bool:
        return "memory" in self._cgroups

    @contextmanager
    def controller_stopped(self) -> Iterator[None]:
        """Clients can't connect. Jobs run on."""
        self.stop("slurmctld")
        try:
            yield
        finally:
            self.start("slurmctld")
            self._await_nodes()

    @contextmanager
    def controller_stalled(self) -> Iterator[None]:
        """Clients time out after 5 s, and what they asked for happens afterwards."""
        self.daemons["slurmctld"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemons["slurmctld"].send_signal(signal.SIGCONT)

    @contextmanager
    def accounting_stopped(self) -> Iterator[None]:
        self.stop("slurmdbd")
        try:
            yield
        finally:
            self.start("slurmdbd")
            self.await_daemon("slurmdbd", lambda: self.listens(6819))

    @contextmanager
    def node_down(self, node: str) -> Iterator[None]:
        """The node's jobs end with NODE_FAIL."""
        # Unless it is drained too, a node that is down comes back whenever it next registers.
        update = f"scontrol update NodeName={node}"
        self.admin(f"{update} State=DRAIN Reason=test; {update} State=DOWN Reason=test")
        try:
            yield
        finally:
            self.stop(node)
            self.admin(f"{update} State=RESUME")
            self.start(node)
            self._await_nodes()

    def cancel_all(self) -> None:
        def empty() -> bool:
            return not self.admin("squeue -h -o %F | xargs -r -t scancel 2>&1 || true")

        eventually(empty, "the queue to empty")

    def _prepare(self) -> None:
        if self._accounting:
            require("slurmdbd", "mariadbd", "mariadb-install-db")
        self._cgroups = {
            controller: cgroup
            for controller in self._controllers
            if (cgroup := self._cleanup.enter_context(own_cgroup(controller, self.root.name)))
        }
        if "freezer" in self._controllers and "freezer" not in self._cgroups:
            raise Unavailable("proctrack/cgroup needs a writable cgroup v1 freezer")

    def _boot(self) -> None:
        self._configure()
        self._start_munge()
        if self._accounting:
            self._start_accounting()
        self.start("slurmctld", "slurmctld", "-D")
        self.await_daemon("slurmctld", lambda: self.listens(6817))
        for node in NODES:
            self._start_node(node)
        self._await_nodes()

    def _configure(self) -> None:
        self.env["SLURM_CONF"] = str(self.root / "slurm.conf")
        conf = _SLURM_CONF
        if self._accounting:
            conf += _ACCOUNTING_CONF
        if self.limits_memory:
            conf += "TaskPlugin=task/cgroup\n"
        if "freezer" in self._cgroups:
            conf = conf.replace("proctrack/linuxproc", "proctrack/cgroup")
        files = {
            "slurm.conf": f"{conf}{self._settings}\n",
            "slurmdbd.conf": _SLURMDBD_CONF,
            "cgroup.conf": _CGROUP_CONF,
            "gres.conf": "Name=gpu Type=fake File=/run/gpu[0-1] Flags=nvidia_gpu_env\n",
        }
        for name, text in files.items():
            (self.root / name).write_text(text.replace("{root}", str(self.root)))
        self.admin("""
            chmod 600 slurmdbd.conf
            mkdir -p state spool-n1 spool-n2 cgroup/memory cgroup/freezer
            mknod /run/gpu0 c 1 3
            mknod /run/gpu1 c 1 3
        """)

    def _start_munge(self) -> None:
        key, socket = self.root / "munge.key", self.root / "munge.sock"
        self.admin(f"mungekey --create --keyfile={key}")
        files = f"--key-file={key} --socket={socket} --pid-file=/run/munged --seed-file=/run/seed"
        self.start("munged", "munged", "--foreground", "--origin=127.0.0.1", *files.split())
        self.await_daemon("munged", socket.exists)

    def _start_accounting(self) -> None:
        options = (
            f"--no-defaults --user=root --datadir={self.root}/db --tmpdir=/run --skip-name-resolve"
            " --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0 --debug-no-sync"
        )
        self.admin(f"mariadb-install-db {options} --skip-test-db")
        options += " --socket=/run/db.sock --bind-address=127.0.0.1 --skip-grant-tables"
        self.start("mariadbd", "mariadbd", *options.split())
        self.await_daemon("mariadbd", lambda: self.listens(3306))
        self.start("slurmdbd", "slurmdbd", "-D")
        self.await_daemon("slurmdbd", lambda: self.listens(6819))
        self.admin(f"""
            sacctmgr -i add cluster test
            sacctmgr -i add qos short MaxWall=5
            sacctmgr -i add qos onejob MaxSubmitJobsPerUser=1
            sacctmgr -i add qos twocores MinTRESPerJob=cpu=2
            sacctmgr -i add account lab
            sacctmgr -i add user {USER} Account=lab QOS=normal,short,onejob,twocores
        """)

    def _start_node(self, node: str) -> None:
        slurmd = f"exec slurmd -D -N {node}"
        if self._cgroups:
            # In a cgroup namespace of its own, slurmd takes our cgroup for the machine's root.
            join = " && ".join(f"echo 0 >{path}/cgroup.procs" for path in self._cgroups.values())
            mount = " && ".join(
                f"mount -t cgroup -o {name} cgroup {self.root}/cgroup/{name}"
                for name in self._cgroups
            )
            slurmd = f"{join} && exec unshare --cgroup --mount sh -c '{mount} && {slurmd}'"
        self._launch_node(node, slurmd)

    def _launch_node(self, node: str, command: str) -> None:
        self.start(node, "sh", "-c", command)

    def _await_nodes(self) -> None:
        def ready() -> bool:
            states = self.run("sinfo", "-h", "-N", "-p", "main", "-o", "%t").stdout.split()
            return len(states) == len(NODES) and {*states} <= {"idle", "mix", "alloc"}

        for node in NODES:
            self.await_daemon(node, ready)
