"""A real controller and a real lead agent, whose followers are played by `followers.py`."""

import socket
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path
from unittest import mock

import msgspec
import probe
import workloads

from runward import backends, train
from runward._agent.handshake import new_secret
from runward._backends import registry
from runward._backends.base import Backend
from runward._backends.local import LocalAgent
from runward._core.pool.policy import PoolPolicy
from runward._protocol.controller import Address, AgentConfig

config = probe.config()


class Simulated(Backend):
    """The lead's own node has no CPUs to offer, so every rank is a follower's."""

    policy = PoolPolicy(per_node=config["per_node"])

    @asynccontextmanager
    async def acquire(self, request):
        lease = self._lease
        with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
            agent_config = AgentConfig(
                str(lease.folder.root),
                str(lease.fence),
                nodes=1 + config["nodes"],
                cpus=0,
                gpus=(),
                lead=Address(*listener.getsockname()),
                listener_fd=listener.fileno(),
                secret=new_secret(),
            )
            argv = [sys.executable, Path(__file__).with_name("followers.py"), *sys.argv[1:]]
            with subprocess.Popen(argv, stdin=subprocess.PIPE).stdin as pipe:
                pipe.write(msgspec.msgpack.encode(agent_config))
            nodes = LocalAgent(agent_config, lease.holder.token)
        with closing(nodes):
            yield nodes


trainer = train.DataParallelTrainer(
    workloads.empty,
    train_loop_config={},
    scaling_config=train.ScalingConfig(num_workers=config["nodes"] * config["per_node"]),
    # Any backend but the local one takes so many workers. Ray itself is never started.
    run_config=train.RunConfig(backend=backends.Ray(snapshot=False)),
)
with mock.patch.dict(registry.BACKENDS, ray="__main__:Simulated"):
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        probe.note(blamed=len(error.worker_failures))
probe.hold("ended")
