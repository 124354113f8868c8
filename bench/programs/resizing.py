"""A loop that notes when each size makes its first and its last step, under each launcher."""

import json
import os
import sys
import time

import probe


def loop(config):
    """With `State` under runward. Elsewhere it loads and saves nothing, which favours the peers."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.Adam(model.parameters())
    batches = torch.ones(4, 8, 64)
    if config["launcher"] == "runward":
        from runward.train.torch import State

        steps = State(model=model, optimizer=optimizer).steps(list(batches), micro_batches=4)
    else:
        steps = iter(lambda: batches[:1], None)
    for step in steps:
        for batch in step:
            model(batch).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            probe.note(stepped_at=time.monotonic(), size=dist.get_world_size())
        time.sleep(0.02)


def await_size(size):
    """Until that many workers have made 25 steps."""
    for _ in range(300):
        with open(os.path.join(probe.FOLDER, "notes.jsonl")) as file:
            last = file.read().split("\n")[-26:-1]
        if len(last) == 25 and all(json.loads(line).get("size") == size for line in last):
            return
        time.sleep(0.2)
    raise TimeoutError(f"{size} workers never trained")


def under_runward(config):
    from runward import backends, train
    from runward.train.torch import TorchTrainer

    cluster = config.get("cluster")
    run = TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig((1, 2)),
        run_config=train.RunConfig("run", backend=backends.Cluster(**cluster) if cluster else None),
    ).start()
    await_size(2)
    for size in config["sizes"]:
        run.resize(size)
        await_size(size)
    if cluster:
        probe.hold("training")
    run.abort()


def under_ray(config):
    """A node joins a cluster of one."""
    import threading

    import ray
    from ray import train
    from ray.cluster_utils import Cluster
    from ray.train.torch import TorchTrainer

    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    ray.init(address=cluster.address)
    trainer = TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=1),
        run_config=train.RunConfig(storage_path=os.path.join(probe.FOLDER, "runs")),
    )
    threading.Thread(target=trainer.fit, daemon=True).start()
    await_size(1)
    cluster.add_node(num_cpus=1)
    await_size(2)
    os._exit(0)


def under_torchrun(config):
    """A second agent joins the first. Each attempt has rendezvous keys of its own."""
    import subprocess

    options = "--nnodes=1:2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400"
    options += " --rdzv-id=bench --local-addr=127.0.0.1 --rdzv-conf=last_call_timeout=1"
    worker = [__file__, json.dumps({"launcher": "worker"})]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    for size in (1, 2):
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *options.split(), *worker], env=env
        )
        await_size(size)


if __name__ == "__main__":
    launchers = {"runward": under_runward, "ray": under_ray, "torchrun": under_torchrun}
    launchers.get(probe.config()["launcher"], loop)(probe.config())
