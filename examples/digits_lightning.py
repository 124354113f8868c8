"""The digits example with PyTorch Lightning: two workers, validated in the background.

Needs lightning and scikit-learn. On GPUs, add `use_gpu=True` to the `ScalingConfig`.
"""

from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runward import train
from runward.train.lightning import (
    DDPStrategy,
    LightningEnvironment,
    TrainReportCallback,
    prepare_trainer,
)
from runward.train.torch import TorchTrainer

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images.astype("float32") / 16, labels, random_state=0
)


class Classifier(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self.net(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)]


def train_loop(config):
    L.seed_everything(0, verbose=False)
    model = Classifier(config["lr"])
    dataset = TensorDataset(torch.tensor(x_train), torch.tensor(y_train))
    loader = DataLoader(dataset, batch_size=16, shuffle=True)
    trainer = L.Trainer(
        max_epochs=config["epochs"],
        strategy=DDPStrategy(),
        plugins=[LightningEnvironment()],
        callbacks=[TrainReportCallback(validation=True)],
        enable_checkpointing=False,  # The run keeps the checkpoints, and the metrics.
        logger=False,
        enable_model_summary=False,
    )
    prepare_trainer(trainer).fit(model, loader)  # It goes on from the run's checkpoint.


@torch.no_grad()
def validate(checkpoint):
    with checkpoint.as_directory() as folder:
        file = Path(folder, TrainReportCallback.CHECKPOINT_NAME)
        model = Classifier.load_from_checkpoint(file, map_location="cpu").eval()
    predictions = model.net(torch.tensor(x_test)).argmax(dim=1)
    return {"accuracy": (predictions.numpy() == y_test).mean()}


result = TorchTrainer(
    train_loop,
    train_loop_config={"epochs": 2, "lr": 0.02},
    scaling_config=train.ScalingConfig(num_workers=2),
    validation_config=train.ValidationConfig(validate),
    run_config=train.RunConfig(
        checkpoint_config=train.CheckpointConfig(
            num_to_keep=2, checkpoint_score_attribute="accuracy"
        )
    ),
).fit()

best, metrics = result.best_checkpoints[-1]
print(f"Held-out accuracy {metrics['accuracy']:.1%} after step {metrics['step']}: {best.path}")
