"""A training loop as researchers write it, which can die at any point of any step.

Only workers import this, as it imports torch.
"""

import hashlib
import random
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from runward import train
from runward.train.collective import all_gather
from runward.train.torch import State, prepare_data_loader, prepare_model
from tests.train.kit import die, is_open, open_gate, rank


class Noisy(Dataset):
    """Each item is augmented with Python's, numpy's and torch's random numbers."""

    def __init__(self, items=58):
        self.x = torch.randn(items, 8, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        log("loaded", index)
        noise = random.random() + numpy.random.rand() + torch.rand(8)
        return self.x[index] + noise / 10, self.x[index].sum(0, keepdim=True), index


def network(width=16, norm=True):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(width)] * norm
    layers = nn.Linear(8, width), *middle, nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, width)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 1))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def log(name, value):
    """Append to a file for each run and rank."""
    context = train.get_context()
    path = Path(f"{context.get_experiment_name()}-{name}-{context.get_world_rank()}.log")
    with path.open("a") as file:
        print(value, file=file)


def is_first(*place):
    """True once in a run."""
    gate = "-".join(map(str, (train.get_context().get_experiment_name(), *place)))
    return not is_open(gate) and not open_gate(gate)


class Faults:
    """`planned` has lists of a rank, a step and a point, and perhaps "raise"."""

    def __init__(self, planned):
        self._planned, self.state = planned, None

    def __call__(self, point):
        for who, step, where, *raises in self._planned:
            is_due = who in (rank(), "all") and (step, where) == (self.state.step, point)
            if is_due and is_first("fault", rank(), step, point):
                if raises:
                    raise ValueError("a bug")
                die()


def digest(*states):
    def flat(tree):
        if isinstance(tree, dict):
            return [x for key, value in tree.items() for x in (repr(key).encode(), *flat(value))]
        if isinstance(tree, list | tuple):
            return [x for value in tree for x in flat(value)]
        if hasattr(tree, "full_tensor"):
            tree = tree.full_tensor()
        return [tree.detach().numpy().tobytes() if torch.is_tensor(tree) else repr(tree).encode()]

    return hashlib.sha256(b"".join(flat(states))).hexdigest()


def usual(config):
    """DDP, Adam, a schedule, dropout, BatchNorm, loader workers and an uneven last batch."""
    fault = Faults(config.get("faults", []))
    model = prepare_model(network(config.get("width", 16)))
    optimizer = torch.optim.Adam(model.parameters(), lr=config.get("lr", 0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    workers = config.get("loader_workers", 0)
    loader = prepare_data_loader(DataLoader(Noisy(), 4, shuffle=True, num_workers=workers))
    own = {"losses": []} if config.get("has_own", True) else {}
    state = fault.state = State(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        own=own,
        save_every=config.get("save_every", "1h"),
    )
    model.module[-1].register_forward_hook(lambda *_: fault("forward")) if hasattr(
        model, "module"
    ) else None
    first = next(model.parameters())
    first.register_hook(lambda gradient: fault("backward") or gradient.clamp(-1, 1))
    optimizer.register_step_pre_hook(lambda *_: fault("before update"))
    for batch in state.batches(loader, epochs=config.get("epochs", 4)):
        log("begun", state.step)
        fault("start")
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        fault("updated")
        optimizer.zero_grad()
        scheduler.step()
        own.get("losses", []).append(loss.item())
        metrics = {"loss": loss, "step": state.step}
        if (state.step + 1) % config.get("report_every", 1000) == 0:
            state.report(metrics, validation=config.get("validates", False))
        else:
            train.report(metrics)
        fault("end")
    fault("after")
    parts = model.state_dict(), optimizer.state_dict(), scheduler.state_dict(), own
    return all_gather([digest(*parts), state.step, state.epoch, random.random()])


def elastic(config):
    """Goes on until the gate "end" opens, or for `max_steps`. Returns its weights."""
    model = prepare_model(network(norm=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    state = State(model=model, optimizer=optimizer, seed=3, save_every="1h")
    loader = DataLoader(Noisy(), 4, shuffle=True)
    for step in state.steps(loader, micro_batches=5, max_steps=config.get("max_steps")):
        log("begun", state.step)
        for batch in step:
            loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        train.report({"step": state.step, "size": train.get_context().get_world_size()})
        time.sleep(config.get("step_s", 0))
        if any(all_gather(is_open("end"))):
            break
    return {
        "steps": state.step,
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
    }
