"""Tune a small network on scikit-learn's digits, ranked on validation that runs beside training.

python examples/sweep_digits.py
"""

import pickle
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from runward import train, tune

EPOCHS, BATCH = 8, 32

digits = load_digits()
x, held_x, y, held_y = train_test_split(digits.data / 16, digits.target, random_state=0)


def forward(weights, images):
    hidden = np.maximum(images @ weights[0], 0)
    return hidden, hidden @ weights[1]


def step(weights, images, labels, lr):
    hidden, logits = forward(weights, images)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    weights[0] -= lr / len(labels) * images.T @ (error @ weights[1].T * (hidden > 0))
    weights[1] -= lr / len(labels) * hidden.T @ error


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return pickle.loads(Path(folder, "model.pickle").read_bytes())


def train_network(config):
    rng, width = np.random.default_rng(0), config["width"]
    done, weights = 0, [rng.normal(0, 0.1, shape) for shape in ((64, width), (width, 10))]
    if checkpoint := train.get_checkpoint():
        done, weights = load(checkpoint)
    for epoch in range(done + 1, EPOCHS + 1):
        for start in range(0, len(x), BATCH):
            step(weights, x[start : start + BATCH], y[start : start + BATCH], config["lr"])
        folder = train.get_context().get_staging_dir()
        Path(folder, "model.pickle").write_bytes(pickle.dumps((epoch, weights)))
        train.report({"epoch": epoch}, train.Checkpoint(folder), validation=True)


def validate(checkpoint):
    _, weights = load(checkpoint)
    _, logits = forward(weights, held_x)
    return {"accuracy": np.mean(logits.argmax(axis=1) == held_y)}


tuner = tune.Tuner(
    train.DataParallelTrainer(train_network, validation_config=train.ValidationConfig(validate)),
    param_space={
        "train_loop_config": {"lr": tune.loguniform(1e-3, 1), "width": tune.choice([16, 64, 256])}
    },
    tune_config=tune.TuneConfig(
        metric="accuracy",
        mode="max",
        num_samples=12,
        scheduler=tune.schedulers.ASHAScheduler(grace_period=2, reduction_factor=2),
        seed=0,
    ),
    run_config=tune.RunConfig(checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
)
best = tuner.fit().get_best_result()
print(f"best: {best.config['train_loop_config']} at epoch {best.metrics['epoch']}")
print(f"its checkpoint scores {validate(best.checkpoint)['accuracy']:.1%} on the held-out digits")
