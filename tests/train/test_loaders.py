"""`prepare_data_loader` with datasets that have indices. Each run tries several loaders."""

import copy
import json
import pickle
from pathlib import Path

import pytest

from runward import train
from runward.train.collective import all_gather
from runward.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from tests.train.kit import die, fit, rank, saved


def numbers(count, batch_size=2, **settings):
    from torch.utils.data import DataLoader

    return prepare_data_loader(DataLoader(range(count), batch_size, **settings))


def epoch_of(loader, epoch=None):
    """The order in which the ranks, together, get the items."""
    if epoch is not None:
        loader.sampler.set_epoch(epoch)
    batches = [batch.tolist() for batch in loader]
    assert len(batches) == len(loader)
    shares = all_gather([item for batch in batches for item in batch])
    return [share[n] for n in range(len(shares[0])) for share in shares if n < len(share)]


def training_step():
    import torch

    model = prepare_model(torch.nn.Linear(1, 1))
    return lambda batch: model(torch.as_tensor(batch).float().reshape(-1, 1)).sum().backward()


def test_each_epoch_has_a_new_order_that_comes_from_the_seed():
    def loop():
        import torch
        from torch.utils.data import DataLoader

        def epochs(seed, numbered=True, **settings):
            if seed is not None:
                torch.manual_seed(seed)
            loader = numbers(25, shuffle=True, **settings)
            assert isinstance(loader, DataLoader)
            return [epoch_of(loader, epoch if numbered else None) for epoch in range(3)]

        def own(seed):
            return torch.Generator().manual_seed(seed)

        seen = {"unseeded": epochs(None, False)}
        late = numbers(25, shuffle=True)
        torch.manual_seed(1)
        seen["seeded late"] = [epoch_of(late, epoch) for epoch in range(3)]
        seen |= {"1": epochs(1), "2": epochs(2), "by rank": epochs(1 + rank())}
        seen["generator 1"] = epochs(7, generator=own(1))
        seen["generator 2"] = epochs(7, generator=own(2))
        seen["workers"] = epochs(1, num_workers=2, persistent_workers=True)
        seen["counted"] = epochs(1, False, num_workers=1, persistent_workers=True)
        seen["made anew"] = [epoch_of(numbers(25, shuffle=True)) for _ in range(3)]
        loader = numbers(25, shuffle=True)
        seen["set once"] = [epoch_of(loader, 0), epoch_of(loader), epoch_of(loader)]
        torch.manual_seed(1)
        plain = DataLoader(range(25), 25, shuffle=True)
        seen["torch"] = [next(iter(plain)).tolist() for _ in range(3)]
        seen["unnumbered"] = epochs(1, False)
        return seen

    runs = [fit(loop, size, cls=TorchTrainer, name=f"r{size}").return_value for size in (1, 3)]
    for seen in runs:
        for name, epochs in seen.items():
            assert [sorted(order) for order in epochs] == [list(range(25))] * 3, name
            assert len({tuple(order) for order in epochs}) == 3, name
        assert seen["1"] == seen["by rank"] == seen["workers"] == seen["seeded late"]
        assert seen["1"] != seen["2"]
        assert seen["generator 1"] != seen["generator 2"]
    one, three = runs
    assert one["1"] == three["1"]
    assert one["unnumbered"] == one["torch"]
    assert one["unseeded"] != three["unseeded"]


def test_a_restart_changes_no_order():
    def loop():
        import torch

        unseeded = numbers(12, shuffle=True)
        torch.manual_seed(0)
        counted = numbers(12, shuffle=True)
        for epoch in range(1 if train.get_checkpoint() else 0, 3):
            orders = [epoch_of(unseeded, epoch), epoch_of(counted)]
            if rank() == 0:
                with open("orders", "a") as file:
                    print(json.dumps(orders), file=file)
                if epoch == 1 and not Path("died").exists():
                    Path("died").touch()
                    die()
            train.report({}, saved(epoch=epoch) if rank() == 0 else None)

    fit(loop, 2, cls=TorchTrainer)
    first, lost, again, last = Path("orders").read_text().splitlines()
    assert lost == again
    assert len({first, lost, last}) == 3


def test_ranks_take_equally_many_steps_and_no_item_is_repeated():
    def loop():
        import torch

        step = training_step()
        for count, size in [(6, 2), (7, 2), (13, 4), (14, 4), (9, 1), (4, 8)]:
            loader, seen = numbers(count, size, shuffle=True), []
            for batch in loader:
                step(batch)
                seen.append(batch.tolist())
            assert max(map(len, seen)) <= size
            assert set(all_gather(len(seen))) == {len(loader)}
            items = [item for share in all_gather(seen) for batch in share for item in batch]
            assert sorted(items) == list(range(count))

        assert epoch_of(numbers(17, drop_last=True)) == list(range(12))
        assert epoch_of(numbers(2)) == [0, 1]
        with_buffers = prepare_model(torch.nn.BatchNorm1d(1)).eval()
        total = 0
        for batch in numbers(11, 1):
            with torch.no_grad():
                with_buffers(batch.float()[:, None])
            total += batch.item()
        assert sum(all_gather(total)) == sum(range(11))

        for count, size, work in [(11, 1, step), (4, None, step), (8, 1, lambda _: report())]:
            with pytest.raises(ValueError, match="drop_last=True"):
                list(map(work, numbers(count, size)))
        return len(list(map(step, numbers(11, 1, drop_last=True))))

    def report():
        train.report({})

    assert fit(loop, 3, cls=TorchTrainer).return_value == 3


def test_one_rank_may_look_at_a_batch_but_an_epoch_of_its_own_is_noticed():
    def loop():
        step, loader, seen = training_step(), numbers(16, shuffle=True), []
        if rank() == 0:
            next(iter(loader))
        for batch in loader:
            step(batch)
            seen += batch.tolist()
        if rank() == 0:
            list(loader)
        with pytest.raises(ValueError, match="set_epoch"):
            list(map(step, loader))
        return [
            sorted(item for own in all_gather(seen) for item in own),
            sorted(epoch_of(loader, 2)),
        ]

    assert fit(loop, 2, cls=TorchTrainer).return_value == [list(range(16))] * 2


def test_a_prepared_loader_copies_and_pickles_on_any_device():
    def loop():
        from unittest import mock

        import torch

        on_cpu = numbers(8, shuffle=True)
        with mock.patch("runward.train.torch.get_device", return_value=torch.device("meta")):
            moved = numbers(8, shuffle=True)
        for clone in (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
            assert epoch_of(clone(on_cpu), 3) == epoch_of(on_cpu, 3)
            twin = clone(moved)
            assert (len(twin), twin.batch_size) == (2, 2)
            assert [batch.device.type for batch in twin] == ["meta", "meta"]
        return epoch_of(prepare_data_loader(numbers(8)))

    assert fit(loop, 2, cls=TorchTrainer).return_value == list(range(8))


def test_each_look_gives_a_new_batch():
    def loop():
        loader = numbers(1000, 4, shuffle=True)
        looks = {tuple(next(iter(loader)).tolist()) for _ in range(3 + rank())}
        return len(looks), sorted(epoch_of(loader))

    assert fit(loop, 2, cls=TorchTrainer).return_value == [3, list(range(1000))]


def test_training_on_fewer_items_than_ranks_is_refused():
    def loop():
        list(map(training_step(), numbers(1)))

    with pytest.raises(train.TrainingFailedError, match="would have no item"):
        fit(loop, 2, cls=TorchTrainer)
