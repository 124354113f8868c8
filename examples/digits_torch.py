"""The digits example with PyTorch: two workers under DistributedDataParallel.

Needs torch and scikit-learn. On GPUs, add `use_gpu=True` to the `ScalingConfig`.
"""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runward import train
from runward.train.torch import State, TorchTrainer, prepare_data_loader, prepare_model

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images.astype("float32") / 16, labels, random_state=0
)


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def train_loop(config):
    torch.manual_seed(0)
    model = prepare_model(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    dataset = TensorDataset(torch.tensor(x_train), torch.tensor(y_train))
    loader = prepare_data_loader(DataLoader(dataset, batch_size=32, shuffle=True))
    state = State(model=model, optimizer=optimizer)  # After a lost worker, this restores both.
    for x, y in state.batches(loader, epochs=config["epochs"]):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (state.step + 1) % len(loader) == 0:
            state.report({"epoch": state.epoch + 1, "loss": loss}, validation=True)


@torch.no_grad()
def validate(checkpoint):
    model = make_model()
    with checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(Path(folder, "model.pt")))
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
