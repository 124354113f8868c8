"""The program in the sandbox that starts Ray's nodes, and stays connected to answer questions.

So tests needn't import Ray. Each line of input is a method's name and arguments, as a JSON list,
and each line of output is what it returned.
"""

import json
import os
import signal
import sys
from contextlib import suppress

import ray
from ray._private import state  # The public state API needs the dashboard.
from ray.cluster_utils import Cluster
from ray.util.placement_group import PlacementGroup

SYSTEM_CONFIG = {
    # A dead node refuses each check at once, while a busy one has time to answer.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
    "health_check_timeout_ms": 20_000,
    # Do nothing that no test asks for.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "event_stats": False,
    "memory_monitor_refresh_ms": 0,
    "task_events_report_interval_ms": 0,
}


class Keeper:
    def __init__(self):
        # This is Ray's way to have several nodes on one machine. Kept to 127.0.0.1, `ray start`
        # starts only heads. The sandbox ends them all.
        self._cluster = Cluster(shutdown_at_exit=False)

    def start_head(self):
        self.add_node(
            "head", {}, include_dashboard=False, no_monitor=True, _system_config=SYSTEM_CONFIG
        )
        ray.init(self._cluster.address, log_to_driver=False)
        return self._cluster.address

    def add_node(self, name, resources, **options):
        self._cluster.add_node(
            node_name=name,
            node_ip_address="127.0.0.1",
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            resources=resources,
            object_store_memory=80_000_000,
            **options,
        )

    def nodes(self):
        return {node["NodeName"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def in_use(self):
        return {
            "drivers": sorted(drivers()),
            "actors": [actor["ActorClassName"] for actor in actors()],
            "placement_groups": [list(group["bundles"].values()) for group in placement_groups()],
        }

    def evict(self):
        """Start to end what is in use, and say what that was. Most of it dies with its driver."""
        found = self.in_use()
        for pid in found["drivers"]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for named in ray.util.list_named_actors(all_namespaces=True):
            with suppress(ValueError):
                ray.kill(ray.get_actor(**named))
        for group in placement_groups():
            group_id = ray.PlacementGroupID.from_hex(group["placement_group_id"])
            ray.util.remove_placement_group(PlacementGroup(group_id))
        return found


def drivers():
    return {job["DriverPid"] for job in state.jobs() if not job["IsDead"]} - {os.getpid()}


def actors():
    return [actor for actor in state.actors().values() if actor["State"] != "DEAD"]


def placement_groups():
    groups = ray.util.placement_group_table().values()
    return [group for group in groups if group["state"] != "REMOVED"]


def serve():
    # Ray and its daemons print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    keeper = Keeper()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(keeper, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve()
