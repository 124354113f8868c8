"""Two workers train a classifier of handwritten digits, while its checkpoints are validated.

Needs numpy and scikit-learn. Run it with `make demo`.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from runward import train

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, labels, random_state=0)


def load(checkpoint):
    with checkpoint.as_directory() as folder, np.load(Path(folder, "model.npz")) as saved:
        return saved["weights"], int(saved["epoch"])


def train_loop(config):
    context = train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    x, y = x_train[rank::size], y_train[rank::size]
    # After a lost worker, the function starts again with the last checkpoint.
    checkpoint = train.get_checkpoint()
    weights, done = load(checkpoint) if checkpoint else (np.zeros((64, 10)), 0)

    for epoch in range(done + 1, config["epochs"] + 1):
        order = np.random.default_rng(epoch).permutation(len(x))
        for batch in np.array_split(order, config["steps"]):
            odds = np.exp(x[batch] @ weights)
            probabilities = odds / odds.sum(axis=1, keepdims=True)
            gradient = x[batch].T @ (probabilities - np.eye(10)[y[batch]]) / len(batch)
            weights -= config["lr"] * np.mean(train.collective.all_gather(gradient), axis=0)

        metrics = {"epoch": epoch, "train_accuracy": accuracy(weights, x, y)}
        if rank == 0:  # All ranks have the same weights, so one of them saves.
            with tempfile.TemporaryDirectory() as folder:
                np.savez(Path(folder, "model.npz"), weights=weights, epoch=epoch)
                train.report(metrics, train.Checkpoint.from_directory(folder), validation=True)
        else:
            train.report(metrics)


def accuracy(weights, x, y):
    return np.mean((x @ weights).argmax(axis=1) == y)


def validate(checkpoint):
    weights, _ = load(checkpoint)
    return {"accuracy": accuracy(weights, x_test, y_test)}


result = train.DataParallelTrainer(
    train_loop,
    train_loop_config={"epochs": 5, "steps": 30, "lr": 1.0},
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
