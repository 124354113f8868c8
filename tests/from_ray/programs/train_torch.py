"""Data-parallel PyTorch: a wrapped model, a sharded loader, and weights read back."""

import json
import os
import tempfile

import ray.train.torch
import torch
from torch.utils.data import DataLoader, TensorDataset


def train_func(config):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model = ray.train.torch.prepare_model(model)
    inputs = torch.arange(8.0).unsqueeze(1) / 8
    loader = DataLoader(TensorDataset(inputs, 3 * inputs), batch_size=2, shuffle=True)
    loader = ray.train.torch.prepare_data_loader(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for epoch in range(2):
        if ray.train.get_context().get_world_size() > 1:
            loader.sampler.set_epoch(epoch)
        rows = []
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            rows += (8 * x).flatten().tolist()
        metrics = {
            "rows": rows,
            "batches": len(loader),
            "wrapper": type(model).__name__,
            "device": str(ray.train.torch.get_device()),
            "backend": torch.distributed.get_backend(),
        }
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                torch.save(model.module.state_dict(), os.path.join(folder, "model.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report(metrics, checkpoint=checkpoint)


result = ray.train.torch.TorchTrainer(
    train_func,
    train_loop_config={"lr": 0.5},
    torch_config=ray.train.torch.TorchConfig(backend="gloo"),
    scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=False),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
).fit()
with result.checkpoint.as_directory() as folder:
    weight = torch.load(os.path.join(folder, "model.pt"))["weight"].item()
print(json.dumps({"weight": round(weight, 4), **result.metrics}))
