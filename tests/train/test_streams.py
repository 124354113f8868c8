"""`prepare_data_loader` with an IterableDataset. Each run tries several streams."""

import copy
import itertools
import random

import pytest

from runward import train
from runward.train.collective import all_gather
from runward.train.torch import TorchTrainer, prepare_data_loader
from tests.train.kit import fit, rank
from tests.train.test_loaders import training_step


def stream(read, length=None):
    from torch.utils.data import IterableDataset

    methods = {"__iter__": lambda _: iter(read())}
    if length is not None:
        methods["__len__"] = lambda _: length
    return type("Stream", (IterableDataset,), methods)()


def loader_of(read, batch_size=4, length=None, **settings):
    from torch.utils.data import DataLoader

    return prepare_data_loader(DataLoader(stream(read, length), batch_size, **settings))


def by_rank(items):
    return items[rank() :: train.get_context().get_world_size()]


def by_worker(items):
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


def items_of(loader, step=lambda batch: None):
    seen = []
    for batch in loader:
        step(batch)
        seen += batch.tolist() if loader.batch_size else [batch]
    return sorted(itertools.chain(*all_gather(seen)))


@pytest.mark.parametrize("size", [1, 3])
def test_each_item_is_seen_once_however_the_stream_shards_itself(size):
    def loop():
        step, items = training_step(), list(range(121))
        for read, workers in itertools.product(
            [
                lambda: items,
                lambda: by_rank(items),
                lambda: by_worker(items),
                lambda: by_worker(by_rank(items)),
                lambda: by_rank([items[:90], items[90:], []] if size > 1 else [items])[0],
            ],
            [0, 2],
        ):
            loader = loader_of(read, num_workers=workers, persistent_workers=workers > 0)
            next(iter(loader))
            loader.sampler.set_epoch(1)
            assert items_of(loader, step) == items_of(copy.copy(loader), step) == items

        once = iter(items)
        assert items_of(loader_of(lambda: once), step) == items
        assert items_of(loader_of(lambda: items, None)) == items
        assert items_of(loader_of(list)) == []
        assert len(set(items_of(loader_of(lambda: items, drop_last=True), step))) == 120
        repeats = [*items, 0, 0, 0]
        assert items_of(loader_of(lambda: by_rank(repeats)), step) == sorted(repeats)
        endless = itertools.islice(loader_of(itertools.count), 5)
        firsts = all_gather([item for batch in endless for item in batch.tolist()])
        assert sorted(itertools.chain(*firsts)) == list(range(20 * size))
        sized = loader_of(lambda: items, length=121, num_workers=2)
        return [len(sized), len(list(map(step, sized)))]

    assert fit(loop, size, cls=TorchTrainer).return_value == [{1: 31, 3: 11}[size]] * 2


def test_items_of_any_kind_and_a_stream_that_its_workers_set_up():
    def loop():
        import numpy
        import torch
        from torch.utils.data import DataLoader, get_worker_info

        table = torch.arange(40.0).reshape(2, 20).bfloat16()

        def rows():
            for n in range(20):
                array = numpy.asfortranarray(numpy.full((2, 3), n))
                yield {"x": table[:, n], "y": array, "n": torch.tensor(n), "none": torch.ones(0)}

        seen = [n for batch in loader_of(rows, 3, num_workers=1) for n in batch["n"].tolist()]

        def give_half(worker):
            get_worker_info().dataset.half = range(10 * worker, 10 * worker + 10)

        halves = stream(lambda: halves.half)
        loader = prepare_data_loader(DataLoader(halves, 3, num_workers=2, worker_init_fn=give_half))
        return [sorted(itertools.chain(*all_gather(seen))), items_of(loader)]

    assert fit(loop, 2, cls=TorchTrainer).return_value == [list(range(20))] * 2


def test_what_cannot_be_known_is_refused_with_what_to_pass():
    def loop():
        from torch.utils.data import DataLoader

        items, buffer = list(range(100)), [0]

        def reusing():
            for buffer[0] in items:
                yield buffer

        for read, reason in [
            (lambda: random.sample(items, 100), "other items each time"),
            (lambda: [item + random.random() for item in items], "other items each time"),
            (lambda: [0] * 50 + by_rank(items), "go on with others"),
            (reusing, "changes items"),
            (lambda: [(item for item in items)], "can't be compared"),
        ]:
            with pytest.raises(ValueError, match=f"{reason}.*add_dist_sampler=False"):
                items_of(loader_of(read))
        step = training_step()
        with pytest.raises(ValueError, match="drop_last=True"):
            items_of(loader_of(lambda: range(7), 1), step)
        assert len(items_of(loader_of(lambda: range(7), 1, drop_last=True), step)) == 6
        own = DataLoader(stream(lambda: random.sample(by_rank(items), 50)))
        assert items_of(prepare_data_loader(own, add_dist_sampler=False)) == items
        items_of(loader_of(lambda: random.Random(rank()).sample(items, 100)))

    with pytest.raises(train.TrainingFailedError, match="same items in different orders"):
        fit(loop, 2, cls=TorchTrainer)
