"""A loop whose steps take as long as its config says. Only workers import this."""

import time

import torch
from torch.utils.data import DataLoader, Dataset

from runward import runs, train
from runward.train.torch import State, prepare_data_loader, prepare_model
from tests.state.kit import Faults, loss_of, network
from tests.train.kit import rank

STEP_S = 0.05


class Slow(Dataset):
    def __init__(self, item_s):
        self._item_s = item_s

    def __len__(self):
        return 12_000

    def __getitem__(self, index):
        time.sleep(self._item_s)
        return torch.ones(8), torch.ones(1)


class Plain:
    """Every rank has to read all of its batches."""

    def __init__(self, loader):
        self._loader = loader

    def __iter__(self):
        return iter(self._loader)

    def __len__(self):
        return len(self._loader)


def loop(config):
    """Rank 0 returns the stragglers of the export, as it is after each step from the 50th on."""
    extra_s = {config.get("slow"): 0.3 * STEP_S * (rank() == 1)}
    model, fault = prepare_model(network(norm=False)), Faults(config.get("faults", []))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Slow(config.get("item_s", 0) + extra_s.get("data", 0)))
    loader = Plain(loader) if config.get("is_plain") else loader
    state = fault.state = State(model=model, optimizer=optimizer)
    if shared := config.get("micro_batches"):
        steps = state.steps(loader, max_steps=config["steps"], micro_batches=shared)
    else:
        steps = ([x] for x in state.batches(prepare_data_loader(loader), max_steps=config["steps"]))
    seen = []
    for step in steps:
        for batch in step:
            time.sleep(STEP_S + extra_s.get("compute", 0))
            loss_of(model, batch).backward()
        fault("end")
        optimizer.step()
        optimizer.zero_grad()
        if state.step >= 49 and rank() == 0:
            seen.append(runs.get(train.get_context().get_experiment_name()).export()["straggler"])
    return seen
