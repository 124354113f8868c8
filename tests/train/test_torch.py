"""Torch is imported only in workers: once this process had it, every run would preload it."""

import sys

import pytest

from runward import train
from runward.train.collective import all_gather
from runward.train.torch import TorchTrainer, get_device, prepare_data_loader, prepare_model
from tests.train.kit import fit, rank


def test_ddp_with_a_loader_that_has_workers(lab):
    def loop():
        import torch
        from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                return float(index), rank()

        drawn = torch.rand(1).item()
        model = prepare_model(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        loader = prepare_data_loader(DataLoader(Numbers(), 2, shuffle=True, num_workers=2))
        epochs, loaded_for = [], set()
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            epochs.append([])
            for x, ranks in loader:
                loss = model(x.float()[:, None]).square().mean()
                loss.backward()
                optimizer.step()
                epochs[-1] += x.tolist()
                loaded_for.update(ranks.tolist())
        half = torch.tensor(0.5, dtype=torch.bfloat16)
        train.report({"loss": loss, "half": half, "nan": torch.tensor(torch.nan)})

        refused = 0
        for sampler in (WeightedRandomSampler([1] * 16, 4), RandomSampler(Numbers(), True, 99)):
            try:
                prepare_data_loader(DataLoader(Numbers(), sampler=sampler))
            except ValueError as error:
                refused += "add_dist_sampler=False" in str(error)
        return all_gather(
            {
                "setup": [torch.distributed.get_backend(), str(get_device()), type(model).__name__],
                "weight": model.module.weight.item(),
                "epochs": epochs,
                "drawn": drawn,
                "loaded for": sorted(loaded_for),
                "refused": refused,
            }
        )

    result = fit(loop, 2, cls=TorchTrainer)
    zero, one = result.return_value
    assert zero["setup"] == ["gloo", "cpu", "DistributedDataParallel"]
    assert zero["weight"] == one["weight"]
    assert zero["drawn"] != one["drawn"]
    assert sorted(zero["epochs"][0] + one["epochs"][0]) == list(range(16))
    assert zero["epochs"][0] != zero["epochs"][1]
    assert (zero["loaded for"], one["loaded for"]) == ([0], [1])
    assert zero["refused"] == 2
    assert type(result.metrics["loss"]) is float
    assert repr([result.metrics["half"], result.metrics["nan"]]) == "[0.5, nan]"
    assert lab.processes() == []
    assert "torch" not in sys.modules


def test_the_rank_that_raised_is_blamed_and_not_its_peer_in_all_reduce(capsys):
    def loop():
        import torch

        if rank() == 1:
            raise ValueError("bad batch")
        torch.distributed.all_reduce(torch.ones(1))

    with pytest.raises(train.TrainingFailedError, match="rank 1 raised ValueError") as caught:
        fit(loop, 2, cls=TorchTrainer)
    assert list(caught.value.worker_failures) == [1]
    assert "".join(capsys.readouterr()).count("Traceback") == 1
