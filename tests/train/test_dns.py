"""What a group asks of DNS, as a resolver on a sandbox's loopback hears it."""

import sys

import pytest

# It logs each query, and answers that there is no such name.
RESOLVER = """
import socket, sys

server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
with open(sys.argv[1], "w") as log:
    while True:
        query, client = server.recvfrom(512)
        print(query[12:], file=log, flush=True)
        server.sendto(query[:2] + bytes([0x81, 0x83]) + query[4:], client)
"""
SCRIPT = """
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
"""
FUNCTION = """
from runward.train import ScalingConfig
from runward.train.torch import TorchTrainer

TorchTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=2)).fit()
"""


@pytest.fixture
def queries(sandbox):
    log, settings = sandbox.root / "queries", sandbox.root / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\n")
    # With no such file, glibc asks 127.0.0.1 anyway.
    sandbox.admin(f"[ ! -e /etc/resolv.conf ] || mount --bind {settings} /etc/resolv.conf")
    sandbox.start("resolver", sys.executable, "-c", RESOLVER, log)
    sandbox.await_daemon("resolver", log.exists)
    return log


@pytest.mark.parametrize(
    ("source", "launcher"),
    [(FUNCTION, ()), (SCRIPT, ("-m", "runward", "run", "--nproc-per-node=2"))],
    ids=["function", "script"],
)
def test_forming_a_group_asks_nothing_of_dns(sandbox, queries, source, launcher):
    folder = sandbox.folder()
    (folder / "train.py").write_text(source)
    done = sandbox.run(sys.executable, *launcher, "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert queries.read_text() == ""

    sandbox.run("getent", "hosts", "control.invalid")
    assert "control" in queries.read_text()
