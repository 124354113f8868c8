"""A placement group, with an actor and its agent on each node."""

import inspect
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from runward import __version__
from runward._backends.ray.actor import AgentActor, kill_actor
from runward._core.pool.placement import gpus_needed
from runward._model.errors import RunwardError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.spec import Resources
from runward._protocol.controller import AgentConfig
from runward._values.words import counted, one_line

STOP_WAIT_S = 20.0
QUIET_WAIT_S = 1
"""A placement that takes no longer than this goes unmentioned. Ray drops a timeout's fraction."""
UNEXPLAINED_WAIT_S = 15.0
"""How long a placement may take before the user is told, if no shortage explains it."""

_LEAST = 0.001  # Ray takes no empty bundle.
_SLACK = 1e-6

PLACEMENT_LOST = Fault(Kind.LOST, Exit.WORKER_LOST, "Ray lost the placement group")


def fault_of(error: Exception) -> Fault:
    """For an error that is none of Ray's own, such as one from `ray.init`."""
    said = one_line(str(error), 400) or type(error).__name__
    if isinstance(error, OSError):
        return Fault(Kind.LOST, Exit.WORKER_LOST, f"can't reach Ray: {said}")
    return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, f"can't use Ray: {said}")


class Reservation:
    """One placement group and its actors. Every method blocks."""

    def __init__(self, ray: Any, need: Resources, per_node: int | None) -> None:
        self._ray, self._need, self._per_node = ray, need, per_node
        self.released = threading.Event()
        """Every wait ends soon after this is set."""
        self._group: Any = None
        self._cpus = 1.0 if need.cpus is None else need.cpus
        each = per_node or 1
        self._sizes = [min(each, need.workers - at) for at in range(0, need.workers, each)]
        self._actors: dict[str, Any] = {}
        """The actors, by their nodes' ids."""
        self._names: dict[str, str] = {}
        self._marks: dict[str, tuple[Any, str]] = {}
        """What `kill_actor` needs: a call that gives the actor's pid, and its token."""

    def request(self, avoid: Collection[str] = (), exclude: Collection[str] = ()) -> int:
        """Returns how many nodes could serve, or 0 if this Ray can't be told to leave one out."""
        make, bundles = self._ray.util.placement_group, list(map(self._bundle, self._sizes))
        can_avoid = "bundle_label_selector" in inspect.signature(make).parameters
        nodes = [node for node in self._ray.nodes() if node["Alive"] and self._room_on(node)]
        bad = [node["NodeID"] for node in nodes if _name_of(node) in (*avoid, *exclude)]
        room = sum(self._room_on(node) for node in nodes if node["NodeID"] not in bad)
        if room < len(bundles):
            bad = [node["NodeID"] for node in nodes if _name_of(node) in exclude]
        options = {}
        if can_avoid and bad:
            selector = {"ray.io/node-id": f"!in({','.join(bad)})"}
            options["bundle_label_selector"] = [selector] * len(bundles)
        self._group = make(bundles, "STRICT_SPREAD" if self._per_node else "PACK", **options)
        return len(nodes) if can_avoid else 0

    def _room_on(self, node: dict[str, Any]) -> int:
        """How many of the bundles an empty node could take."""
        bundle = self._bundle(self._sizes[0]).items()
        count = min(int(node["Resources"].get(name, 0) / size + _SLACK) for name, size in bundle)
        return min(count, 1) if self._per_node else count

    def close(self, error: Exception | None) -> Fault:
        """Stop the agents, and remove the group. Returns the fault that `error` or a loss means."""
        ray, errors = self._ray, self._ray.exceptions
        try:
            losses = self._stop_actors()
            if self._group is not None:
                ray.util.remove_placement_group(self._group)
        except Exception as late:
            return fault_of(error or late)
        if getattr(error, "actor_init_failed", False):
            said = str(error).strip().splitlines()[-1]
            message = f"runward can't be loaded on Ray's nodes, which need it installed: {said}"
            return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, message)
        if isinstance(error, errors.RayTaskError | RunwardError):
            said = one_line(str(getattr(error, "cause", error)), 400)
            return Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, said)
        if error and not isinstance(error, errors.RayError):
            return fault_of(error)
        return min(losses, key=_is_an_echo, default=PLACEMENT_LOST)

    def _stop_actors(self) -> list[Fault]:
        """Returns the faults of the agents that had died."""
        ray = self._ray
        stops = {node: actor.stop.remote() for node, actor in self._actors.items()}
        _, late = ray.wait(list(stops.values()), num_returns=len(stops), timeout=STOP_WAIT_S)
        losses = [fault for node, stop in stops.items() if (fault := self._loss(node, stop))]
        self._kill_actors([node for node, stop in stops.items() if stop in late])
        for actor in self._actors.values():
            ray.kill(actor)
        return losses

    def wait(self, say: Callable[[str], None]) -> None:
        """Wait for as long as it takes, since the cluster may grow. `say` is told why."""
        began = time.monotonic()
        look_at = began + QUIET_WAIT_S
        while not self._group.wait(QUIET_WAIT_S):
            self._check_wanted()
            if (now := time.monotonic()) >= look_at:
                look_at, why = now + 5 * QUIET_WAIT_S, self._shortage()
                is_due = why or now >= began + UNEXPLAINED_WAIT_S
                if is_due and not self._group.wait(QUIET_WAIT_S):  # We may be what took them.
                    say(f"waiting for Ray to place {self._wanted()}: {why or 'no node has room'}")
        say("")

    def start_agents(self, config: AgentConfig, code: Any, env: dict[str, str]) -> None:
        ray, bundles = self._ray, dict[str, list[int]]()
        placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        for bundle in sorted(placed):
            bundles.setdefault(placed[bundle], []).append(bundle)
        known = {node["NodeID"]: node for node in ray.nodes()}
        actor_class = ray.remote(num_cpus=0, max_concurrency=3)(AgentActor)
        for node, own in bundles.items():
            self._names[node] = _name_of(known[node])
            token = os.urandom(8).hex()
            self._actors[node] = actor_class.options(scheduling_strategy=self._in(own[0])).remote(
                token
            )
            self._marks[node] = self._actors[node].pid.remote(), token
        gpus = self._gpus()
        first = next(iter(bundles))
        host = known[first]["NodeManagerAddress"]
        config = replace(config, nodes=len(bundles), guest_host=host if self._need.fewest else "")
        if len(bundles) > 1:
            config = replace(config, lead=self._get(self._actors[first].listen.remote(host)))
        started = []
        for number, (node, own) in enumerate(bundles.items()):
            own_config = replace(
                config,
                node=number,
                name=self._names[node],
                cpus=self._cpus * sum(self._sizes[bundle] for bundle in own),
                memory_mb=(self._need.memory_mb or 0) * sum(self._sizes[b] for b in own) or None,
                gpus=tuple(dict.fromkeys(str(gpu) for bundle in own for gpu in gpus[bundle])),
            )
            started.append(self._actors[node].start.remote(__version__, own_config, code, env))
        if problem := next(filter(None, map(self._get, started)), None):
            raise RunwardError(problem)

    def receive(self) -> Iterator[bytes]:
        """What the lead agent says, until any agent ends. The others say nothing till then."""
        ray, (lead, *followers) = self._ray, self._actors.values()
        ends = [follower.receive.remote() for follower in followers]
        while True:
            call = lead.receive.remote()
            ready = self._first_of([call, *ends])
            if ready != [call] or not (data := ray.get(call)):
                with suppress(ray.exceptions.RayError):  # It may have had time for last words.
                    yield b"" if ready == [call] else ray.get(call, timeout=1)
                return
            yield data

    def send(self, data: bytes) -> None:
        with suppress(self._ray.exceptions.RayError):  # `receive` is about to find out.
            self._ray.get(next(iter(self._actors.values())).send.remote(data))

    def hang_up(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            next(iter(self._actors.values())).stop.remote()

    def _first_of(self, calls: list[Any]) -> list[Any]:
        while not (ready := self._ray.wait(calls, timeout=QUIET_WAIT_S)[0]):
            self._check_wanted()
        return list(ready)

    def _check_wanted(self) -> None:
        if self.released.is_set():
            raise RunwardError("the placement group was given back")

    def _get(self, call: Any) -> Any:
        return self._ray.get(self._first_of([call])[0])

    def _kill_actors(self, nodes: list[str]) -> None:
        ray, on = self._ray, self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        for node in nodes:
            kill = ray.remote(num_cpus=0, scheduling_strategy=on(node, soft=False))(kill_actor)
            pid, token = self._marks[node]
            with suppress(ray.exceptions.RayError):  # It never started, or its node is lost.
                ray.get(kill.remote(ray.get(pid, timeout=1), token), timeout=STOP_WAIT_S)

    def _bundle(self, workers: int) -> dict[str, float]:
        need = self._need
        each = {
            "CPU": self._cpus or _LEAST,
            "GPU": need.gpus,
            "memory": (need.memory_mb or 0) << 20,
        }
        bundle = {name: amount * workers for name, amount in each.items() if amount}
        if bundle.get("GPU", 0) > 1:
            bundle["GPU"] = gpus_needed(replace(need, workers=workers))
        return bundle

    def _in(self, bundle: int) -> Any:
        strategies = self._ray.util.scheduling_strategies
        return strategies.PlacementGroupSchedulingStrategy(self._group, bundle)

    def _gpus(self) -> list[list[Any]]:
        """Ray tells which GPUs a bundle holds only to what runs in it."""
        if not self._need.gpus:
            return [[] for _ in self._sizes]
        ask = self._ray.remote(num_cpus=0)(_gpu_ids)
        asked = [
            ask.options(num_gpus=self._bundle(size)["GPU"], scheduling_strategy=self._in(bundle))
            for bundle, size in enumerate(self._sizes)
        ]
        return [self._get(answer) for answer in [task.remote() for task in asked]]

    def _wanted(self) -> str:
        """'4 processes with 1 CPU and 1 GPU each, 2 to a node'."""
        each = self._bundle(1).items()
        wants = " and ".join(_amount(name, amount) for name, amount in each if amount > _LEAST)
        if self._need.workers == 1:
            return f"1 process with {wants or 'no CPU'}"
        spread = f", {self._per_node} to a node" if self._per_node else ""
        return f"{self._need.workers} processes with {wants or 'no CPU'} each{spread}"

    def _shortage(self) -> str:
        """'the cluster has 4 GPUs'. Empty if it seems to have enough."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        wanted = {name: amount * self._need.workers for name, amount in self._bundle(1).items()}
        total = {name: sum(node.get(name, 0) for node in nodes) for name in wanted}
        if short := [name for name in wanted if wanted[name] > total[name] + _SLACK]:
            return f"the cluster has {' and '.join(_amount(name, total[name]) for name in short)}"
        largest = self._bundle(self._sizes[0]).items()
        able = sum(all(node.get(name, 0) >= size for name, size in largest) for node in nodes)
        if able < (self._sizes.count(self._sizes[0]) if self._per_node else 1):
            return f"the cluster has {counted(able, 'node') if able else 'no node'} that large"
        free = self._ray.available_resources()
        short = [name for name in wanted if wanted[name] > free.get(name, 0) + _SLACK]
        # How many are free is left out, as it would be news at every look.
        return (
            f"too many of the cluster's {_amount(short[0], total[short[0]])} are in use"
            if short
            else ""
        )

    def _loss(self, node: str, stop: Any) -> Fault | None:
        try:
            fault: Fault | None = self._ray.get(stop, timeout=0)
        except self._ray.exceptions.RayError:
            message = f"the Ray node {self._names[node]} was lost, or runward's actor on it was"
            return Fault(Kind.LOST, Exit.NODE_FAILURE, message)
        return fault


def _name_of(node: dict[str, Any]) -> str:
    """A node that nobody has named goes by its address, which says less than its host's name."""
    is_named = node.get("NodeName") not in (None, "", node["NodeManagerAddress"])
    return str(node["NodeName" if is_named else "NodeManagerHostname"])


def _gpu_ids() -> list[Any]:
    import ray

    return list(ray.get_gpu_ids())


def _is_an_echo(fault: Fault) -> bool:
    """A lead agent that loses another node's agent exits with a code, and prints nothing."""
    return fault.exit_code is not None and not fault.output


def _amount(name: str, amount: float) -> str:
    if name == "memory":
        return f"{amount / 2**30:.3g} GiB"
    return counted(int(amount), name) if amount == int(amount) else f"{amount:g} {name}s"
