"""Ray with a head that has no CPUs, and two nodes, n1 and n2, each with 4 CPUs and 2 pretend GPUs.

Every node has the address 127.0.0.1 and the host name `localhost`, so they are known by their
`NodeName`. Ray's logs are in /run/ray, inside the sandbox.
"""

import json
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from clusters.sandbox import UID, USER, Sandbox, Unavailable, kill_tree
from support import eventually

NODES = ("n1", "n2")
RESOURCES = {"CPU": 4, "GPU": 2}


class Ray(Sandbox):
    programs = ("setpriv",)

    def nodes(self) -> dict[str, dict[str, float]]:
        """The resources of each live node, by name. The head is called `head`."""
        return self._call("nodes")

    def in_use(self) -> dict[str, list[Any]]:
        """The `drivers`, `actors` and `placement_groups` that are alive or waiting."""
        return self._call("in_use")

    def unshared_folder(self) -> Path:
        """Like `folder`, but Ray's tasks and actors can neither see it nor create it."""
        return self.folder(self._unshared)

    def add_node(self, name: str, resources: Mapping[str, float] = RESOURCES) -> None:
        """It stays until `reset`."""
        self._resources[name] = dict(resources)
        self._call("add_node", name, self._resources[name])

    @contextmanager
    def node_down(self, node: str) -> Iterator[None]:
        """Everything on the node is killed. It comes back under its name, with a new node id."""
        self._kill_node(node)
        try:
            yield
        finally:
            self.add_node(node, self._resources[node])

    def reset(self) -> None:
        """End all that is `in_use`, and remove the nodes that were added."""
        for node in self.nodes().keys() - {"head", *NODES}:
            self._kill_node(node)
        eventually(lambda: not any(self._call("evict").values()), "the cluster to empty")

    def _prepare(self) -> None:
        if not find_spec("ray"):
            raise Unavailable("ray not installed: it comes with the extra `ray`")
        self._resources: dict[str, dict[str, float]] = {}
        self._unshared = self.root / "unshared"
        self._unshared.mkdir()
        self._unshared.chmod(0o755)

    def _boot(self) -> None:
        self._start_keeper()
        self.env["RAY_ADDRESS"] = self._call("start_head")
        for node in NODES:
            self.add_node(node)

    def _start_keeper(self) -> None:
        """The nodes descend from it, and share a mount namespace that hides `_unshared`."""
        hide = f'mount -t tmpfs -o ro tmpfs {self._unshared} && exec "$@"'
        with (self.root / "keeper.log").open("w") as log:
            keeper = self.popen(
                *("unshare", "--mount", "sh", "-c", hide, "keeper"),
                *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
                # Without -P, the script's `import ray` would find this module.
                *("python", "-P", Path(__file__).with_name("ray_keeper.py")),
                root=True,
                cwd=self.home,
                env={"HOME": str(self.home), "USER": USER, "LOGNAME": USER},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._keeper = self._cleanup.enter_context(keeper)
        self._cleanup.callback(keeper.kill)

    def _kill_node(self, name: str) -> None:
        (keeper,) = psutil.Process(self._keeper.pid).children()
        daemons = (child for child in keeper.children() if child.status() != psutil.STATUS_ZOMBIE)
        (raylet,) = (daemon for daemon in daemons if f"--node-name={name}" in daemon.cmdline())
        kill_tree(raylet)
        eventually(lambda: name not in self.nodes(), f"Ray to miss {name}")

    def _call(self, method: str, *arguments: object) -> Any:
        print(json.dumps([method, *arguments]), file=self._keeper.stdin, flush=True)
        if not (answer := self._keeper.stdout.readline()):
            raise RuntimeError(f"Ray's keeper exited:\n{(self.root / 'keeper.log').read_text()}")
        return json.loads(answer)
