"""The digits example with PyTorch: two workers under DistributedDataParallel.

Needs torch and scikit-learn. On GPUs, add `use_gpu=True` to the `ScalingConfig`.
"""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runward import train
from runward.train.torch import TorchTrainer, prepare_data_loader, prepare_model

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images.astype("float32") / 16, labels, random_state=0
)


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"), map_location="cpu")


def train_loop(config):
    torch.manual_seed(0)
    model = make_model()
    parallel = prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    dataset = TensorDataset(torch.tensor(x_train), torch.tensor(y_train))
    loader = prepare_data_loader(DataLoader(dataset, batch_size=32, shuffle=True))
    done = 0
    # After a lost worker, the function starts again with the last checkpoint.
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]

    context = train.get_context()
    for epoch in range(done + 1, config["epochs"] + 1):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            loss = nn.functional.cross_entropy(parallel(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        metrics = {"epoch": epoch, "loss": loss}
        if context.get_world_rank() == 0:  # All ranks have the same weights, so one of them saves.
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with tempfile.TemporaryDirectory() as folder:
                torch.save({**state, "epoch": epoch}, Path(folder, "state.pt"))
                train.report(metrics, train.Checkpoint.from_directory(folder), validation=True)
        else:
            train.report(metrics)


@torch.no_grad()
def validate(checkpoint):
    model = make_model()
    model.load_state_dict(load(checkpoint)["model"])
    predictions = model(torch.tensor(x_test)).argmax(dim=1)
    return {"accuracy": (predictions.numpy() == y_test).mean()}


result = TorchTrainer(
    train_loop,
    train_loop_config={"epochs": 5, "lr": 0.02},
    scaling_config=train.ScalingConfig(num_workers=2),
    validation_config=train.ValidationConfig(validate),
    run_config=train.RunConfig(
        checkpoint_config=train.CheckpointConfig(
            num_to_keep=2, checkpoint_score_attribute="accuracy"
        )
    ),
).fit()

best, metrics = result.best_checkpoints[-1]
print(f"Held-out accuracy {metrics['accuracy']:.1%} after epoch {metrics['epoch']}: {best.path}")
