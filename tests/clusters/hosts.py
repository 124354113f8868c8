"""Slurm whose nodes are hosts of their own: each has a name, two interfaces, and its own mounts.

`eth0` is on 10.0.0.0/24, where the hosts' names lead and the login node is too. `ib0` is on
10.1.0.0/24, with the nodes alone. Both bridges are inside the sandbox, and lead nowhere else.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from clusters.lagging import mount_command
from clusters.slurm import NODES, Slurm

_HOSTS = {"login": "10.0.0.10"} | {node: f"10.0.0.{node[1:]}" for node in NODES}
_NETWORKS = {"eth0": "10.0.0", "ib0": "10.1.0"}


class SlurmOnHosts(Slurm):
    """With `lag_s`, every host sees the folder `shared` through caches of its own."""

    programs = (*Slurm.programs, "nft")

    def __init__(self, *, lag_s: float = 0.0, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._lag_s = lag_s

    @contextmanager
    def partitioned(self, node: str) -> Iterator[None]:
        """No packet reaches the node or leaves it. It keeps the shared storage, and runs on."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} != "lo" drop; }};'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.admin(f"ip netns exec {node} nft 'table inet cut {{ {' '.join(chains)} }}'")
        try:
            yield
        finally:
            self.admin(f"ip netns exec {node} nft delete table inet cut")

    def _configure(self) -> None:
        super()._configure()
        conf = self.root / "slurm.conf"
        text = conf.read_text().replace("localhost(127.0.0.1)", f"login({_HOSTS['login']})")
        conf.write_text(re.sub(r"NodeHostname=localhost NodeAddr=\S+ Port=\d+", "", text))
        names = "".join(f"{address} {name}\n" for name, address in _HOSTS.items())
        (self.root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.admin("""
            hostname login
            mount --bind hosts /etc/hosts
            mount --bind nsswitch.conf /etc/nsswitch.conf
        """)
        self._connect()
        self.shared, self._disk = self.folder(), self.folder()
        self.admin(f"mount --bind {self.shared} {self._disk}; {self._mount_shared}")

    def _connect(self) -> None:
        lines = [f"ip netns add {node}; ip -n {node} link set lo up" for node in NODES]
        for interface, network in _NETWORKS.items():
            lines.append(f"ip link add name {interface} up type bridge")
            for node in NODES:
                port = f"{node}-{interface}"
                lines += [
                    f"ip link add name {port} type veth peer name {interface} netns {node}",
                    f"ip link set dev {port} master {interface} up",
                    f"ip -n {node} address add {network}.{node[1:]}/24 dev {interface}",
                    f"ip -n {node} link set dev {interface} up",
                ]
        self.admin("\n".join([*lines, f"ip address add {_HOSTS['login']}/24 dev eth0"]))

    @property
    def _mount_shared(self) -> str:
        mount = mount_command(self._disk, self.shared, self._lag_s) if self._lag_s else ""
        return f"! mountpoint -q {self.shared} || umount -l {self.shared}; {mount or ':'}"

    def _launch_node(self, node: str, command: str) -> None:
        (self.root / f"{node}.sh").write_text(f"hostname {node}\n{self._mount_shared}\n{command}\n")
        enter = ("nsenter", f"--net=/run/netns/{node}", "unshare", "--uts", "--mount")
        self.start(node, *enter, "sh", self.root / f"{node}.sh")
