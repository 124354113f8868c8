"""One training loop, as it is written for runward, for torchrun and for torchft.

Each rank notes its pid, and rank 0 each step that it begins, with the batches trained on so far.
"""

import glob
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from datetime import timedelta

import probe
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, BATCH = 256, 2048
CHECKPOINT_STEPS = 20


def parts():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    blocks = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()) for _ in range(6))
    model = nn.Sequential(*itertools.chain(*blocks), nn.Linear(WIDTH, 1))
    return model, torch.optim.Adam(model.parameters())


def loader_for(rank):
    """Each item is a whole batch, so that loading costs next to nothing."""
    items = torch.randn(BATCH, WIDTH).expand(2000, -1, -1)
    sampler = DistributedSampler(items, 2, rank)
    return DataLoader(TensorDataset(items), None, sampler=sampler)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch[0]).square().mean().backward()
    optimizer.step()


def begin(rank, batches):
    if rank == 0:
        probe.note(batches=batches, at=time.monotonic())


def with_state(config):
    from runward.train.torch import State

    dist.init_process_group("gloo")
    (model, optimizer), rank = parts(), dist.get_rank()
    probe.note(rank=rank, pid=os.getpid())
    model = nn.parallel.DistributedDataParallel(model)
    state = State(model=model, optimizer=optimizer)
    for batch in state.batches(loader_for(rank)):
        begin(rank, 2 * state.step)
        step(model, optimizer, batch)


def with_checkpoints(config):
    """Each attempt has its own keys in torchrun's store, or it would read the last one's."""
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    probe.note(rank=rank, pid=os.getpid())
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
    (model, optimizer), done = parts(), 0
    if os.path.exists("saved.pt"):
        weights, moments, done = torch.load("saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = nn.parallel.DistributedDataParallel(model)
    for number, batch in enumerate(endless(loader_for(rank)), done):
        begin(rank, 2 * number)
        step(parallel, optimizer, batch)
        if rank == 0 and (number + 1) % CHECKPOINT_STEPS == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), number + 1], "draft.pt")
            os.replace("draft.pt", "saved.pt")


def with_torchft(config):
    """The lighthouse, and two replicas of one rank each, which are started again when they die."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer("127.0.0.1:0", 1, 100, 100, 1000)
    address = "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2]
    replicas = {}
    while True:
        for rank in (0, 1):
            if rank not in replicas or replicas[rank].poll() is not None:
                own = json.dumps({"workload": "replica", "rank": rank, "lighthouse": address})
                replicas[rank] = subprocess.Popen([sys.executable, __file__, own])
        time.sleep(0.05)


def replica(config):
    import torchft

    rank, (model, optimizer) = config["rank"], parts()
    probe.note(rank=rank, pid=os.getpid())
    store, both = dist.TCPStore("127.0.0.1", 0, is_master=True), (model, optimizer)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        lambda saved: [part.load_state_dict(own) for part, own in zip(both, saved, strict=True)],
        lambda: [part.state_dict() for part in both],
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=config["lighthouse"],
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        timeout=timedelta(seconds=5),
    )
    managed = torchft.Optimizer(manager, optimizer)
    for batch in endless(loader_for(rank)):
        begin(rank, manager.batches_committed())
        managed.zero_grad()
        model(batch[0]).square().mean().backward()
        # torchft 0.2.0's DistributedDataParallel fails an assertion in a replica whose peer dies.
        gradients = [each.grad for each in model.parameters()]
        manager.allreduce(flat := nn.utils.parameters_to_vector(gradients)).wait()
        nn.utils.vector_to_parameters(flat, gradients)
        managed.step()


def cost(config):
    """Two copies of the model take turns, one in `State`'s loop and one in a plain loop."""
    from runward.train.torch import State

    dist.init_process_group("gloo")
    (model, optimizer), (plain, its_optimizer) = parts(), parts()
    model, plain = map(nn.parallel.DistributedDataParallel, (model, plain))
    loaders, turn = [loader_for(dist.get_rank()) for _ in range(2)], config["turn"]
    state, batches, times = State(model=model, optimizer=optimizer), endless(loaders[1]), []
    for batch in state.batches(loaders[0], max_steps=turn * config["turns"] + 1):
        if state.step % turn == 0:
            times.append(time.perf_counter())
            for other in itertools.islice(batches, turn):
                step(plain, its_optimizer, other)
            times.append(time.perf_counter())
        step(model, optimizer, batch)
    spans = [(end - start) / turn for start, end in itertools.pairwise(times)][2:-1]
    if dist.get_rank() == 0:
        probe.note(plain_s=statistics.mean(spans[::2]), state_s=statistics.mean(spans[1::2]))


def large(config):
    """A step waits until the last save is on disk, as a period of 1% would have it."""
    from runward import train
    from runward.train.torch import State

    model = nn.ParameterList(torch.ones(2**22) for _ in range(config["megabytes"] // 16))
    state, run = State(model=model, save_every=1), train.get_context().get_trial_dir()
    before, left_at = _peak_mib(), None
    for _ in state.batches(range(9), max_steps=9):
        if left_at:
            probe.note(blocked_s=time.perf_counter() - left_at)
        while state.step and not glob.glob(f"{run}/manifests/*_step_{state.step}.json"):
            time.sleep(0.05)
        time.sleep(0.5)
        if state.step == 3:  # Before the clones, which would count too.
            probe.note(copies=(_peak_mib() - before) / config["megabytes"])
        if state.step >= 3:
            started = time.perf_counter()
            copies = [weights.detach().clone() for weights in model]
            probe.note(copy_s=time.perf_counter() - started)
            del copies
            left_at = time.perf_counter()


def _peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    globals()[probe.config()["workload"]](probe.config())
