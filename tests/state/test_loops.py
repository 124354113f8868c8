"""Loops of other shapes: accumulation, streams, `break`, one loop for each epoch, and scripts."""

import itertools
import random

import pytest

from runward import train, tune
from runward.train.collective import all_gather
from runward.train.torch import State, prepare_data_loader, prepare_model
from tests.state.runs import export, fit, kept, logged, made_again, trainer
from tests.train.kit import contents, rank, saved


def set_up(config, *, norm=True, **parts):
    import torch

    from tests.state import kit

    model = prepare_model(kit.network(norm=norm), parallel_strategy_kwargs=config.get("ddp"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    fault = kit.Faults(config.get("faults", []))
    every = config.get("save_every", "1h")
    fault.state = State(model=model, optimizer=optimizer, save_every=every, **parts)
    return kit, model, optimizer, fault.state, fault


def accumulating(config):
    from torch.utils.data import DataLoader

    kit, model, optimizer, state, fault = set_up(config, norm=config.get("norm", False))
    loader = DataLoader(kit.Noisy(), 4, shuffle=True, num_workers=config.get("loader_workers", 0))
    loader = prepare_data_loader(loader) if config.get("prepares") else loader
    reductions, seen = [], []
    if hasattr(model, "module"):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        def counted(group, bucket):
            reductions.append(bucket.index())
            return allreduce_hook(group, bucket)

        model.register_comm_hook(None, counted)
    for step in state.steps(loader, epochs=config.get("epochs", 2), micro_batches=7):
        reductions.clear()
        kit.log("begun", state.step)
        for batch in step:
            seen.append((state.step, batch[2].tolist(), random.random()))
            kit.loss_of(model, batch).backward()
            fault("within")
        assert len(reductions) == hasattr(model, "module")
        fault("reduced")
        optimizer.step()
        optimizer.zero_grad()
    weights = [x for each in model.parameters() for x in each.flatten().tolist()]
    return (
        sorted(x for own in all_gather(seen) for x in own),
        weights,
        kit.digest(model.state_dict()),
    )


def test_a_step_is_the_same_for_any_number_of_workers():
    """An epoch has 15 batches, so its last step has one, and leaves ranks with none."""
    seen, weights, _ = fit(accumulating, 1, "one").return_value
    assert sorted(index for step, indices, _ in seen if step < 3 for index in indices) == [
        *range(58)
    ]
    for workers, more in (
        (3, {"loader_workers": 1}),
        (4, {"prepares": True, "ddp": {"find_unused_parameters": True}}),
    ):
        other = fit(accumulating, workers, f"of-{workers}", **more).return_value
        assert other[0] == seen
        assert other[1] == pytest.approx(weights, abs=1e-5)
    fit(accumulating, 2, epochs=1)
    resized = fit(accumulating, 3, settings={"allow_changes": True}).return_value
    assert resized[1] == pytest.approx(weights, abs=1e-5)


@pytest.mark.parametrize("norm", [True, False])
def test_accumulation_is_exact_through_deaths(norm):
    faults = [[0, 1, "within"], [2, 2, "reduced"], [1, 3, "within"], [0, 4, "reduced"]]
    calm = fit(accumulating, name="calm", norm=norm).return_value
    assert fit(accumulating, norm=norm, faults=faults).return_value[2] == calm[2]
    assert made_again(0) <= len(faults)


def test_the_gradient_of_a_step_is_the_mean_of_its_batches():
    def loop():
        import torch

        model = prepare_model(torch.nn.Linear(1, 1, bias=False))
        scale = torch.nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0)
        state, found = State(model=model, optimizer=optimizer), []
        batches = [torch.tensor([float(x)]) for x in range(1, 8)]
        for step in state.steps(batches, epochs=1, micro_batches=5):
            for batch in step:
                (model(batch) + scale * batch).sum().backward()
            found += [model.module.weight.grad.item(), scale.grad.item()]
            optimizer.zero_grad()
        try:
            for step in state.steps(batches, epochs=2, micro_batches=5):
                for _ in step:
                    optimizer.step()
        except ValueError as error:
            return found, str(error)

    found, error = fit(loop, 3).return_value
    assert found == pytest.approx([3, 3, 6.5, 6.5])
    assert "Call optimizer.step() after that loop" in error


def test_a_loop_that_accumulates_by_itself_is_exact():
    def loop(config):
        from contextlib import nullcontext

        from torch.utils.data import DataLoader

        kit, model, optimizer, state, fault = set_up(config)
        for batch in state.batches(prepare_data_loader(DataLoader(kit.Noisy(), 4)), max_steps=12):
            is_last = state.step % 3 == 2
            with nullcontext() if is_last else model.no_sync():
                kit.loss_of(model, batch).backward()
            fault("end")
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
        return kit.digest(model.state_dict(), optimizer.state_dict())

    faults = [[0, 1, "end"], [1, 5, "end"], ["all", 10, "end"]]
    calm = fit(loop, name="calm").return_value
    assert fit(loop, faults=faults, save_every=4).return_value == calm


def streaming(config):
    import torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info
    from torchdata.stateful_dataloader import StatefulDataLoader

    kit, model, optimizer, state, fault = set_up(config, norm=False)
    items, kind = kit.Noisy(48), config["kind"]

    class Stream(IterableDataset):
        done = 0

        def __iter__(self):
            info = get_worker_info()
            if kind == "prepared":
                yield from ((x, x[:1]) for x in items.x)
                return
            for index in range(rank() * 2 + info.id, 48, 6)[self.done :]:
                self.done += 1
                yield items[index]
            self.done = 0

    if kind == "stateful":
        Stream.state_dict = lambda self: {"done": self.done}
        Stream.load_state_dict = lambda self, saved: vars(self).update(saved)
    cls = StatefulDataLoader if kind.startswith("stateful") else DataLoader
    loader = cls(Stream(), 2, num_workers=2, persistent_workers=True, prefetch_factor=1)
    for batch in state.batches(
        prepare_data_loader(loader) if kind == "prepared" else loader, epochs=2
    ):
        kit.loss_of(model, batch).mul(torch.rand(())).backward()
        fault("end")
        optimizer.step()
        optimizer.zero_grad()
    return state.step, kit.digest(model.state_dict())


@pytest.mark.parametrize("kind", ["stateful", "stateful loader", "plain", "prepared"])
def test_a_stream_goes_on_from_its_place(kind):
    calm = fit(streaming, name="calm", kind=kind).return_value
    assert calm[0] == 16
    faults = [[1, 7, "end"], [0, 8, "end"], [2, 13, "end"]]
    assert fit(streaming, kind=kind, faults=faults).return_value == calm
    if kind == "stateful":  # Only what its workers had read ahead is read again.
        assert len(logged("loaded")) <= len(logged("loaded", run="calm")) + 3 * 6


def by_epochs(config):
    import torch
    from torch.utils.data import DataLoader

    from tests.state import kit

    model = prepare_model(kit.network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    fault, best = kit.Faults(config.get("faults", [])), []
    fault.state = state = State(
        model=model, optimizer=optimizer, scheduler=scheduler, best=best, save_every="1h"
    )
    loader = prepare_data_loader(DataLoader(kit.Noisy(), 4, shuffle=True))
    train.report({"epoch": -2})
    model.apply(lambda layer: getattr(layer, "reset_parameters", int)())
    for epoch in range(state.epoch if config["skips"] else 0, config.get("epochs", 4)):
        best.append(epoch)
        for batch in state.batches(loader, epochs=epoch + 1):
            optimizer.zero_grad()
            kit.loss_of(model, batch).backward()
            optimizer.step()
            fault("step")
        fault("evaluation")
        scheduler.step()
        best.append(random.random())
        state.report({"epoch": epoch})
        fault("reported")
    train.report({"epoch": -1})
    return kit.digest(model.state_dict(), optimizer.state_dict(), best)


@pytest.mark.parametrize("skips", [True, False])
def test_what_is_done_between_epochs_is_done_once(skips):
    calm = fit(by_epochs, name="calm", skips=skips).return_value
    faults = [[0, 5, "evaluation"], [1, 7, "step"], ["all", 10, "reported"], [2, 15, "evaluation"]]
    upset = fit(by_epochs, skips=skips, faults=[*faults, ["all", 20, "reported"]])
    assert upset.return_value == calm
    assert list(upset.metrics_dataframe.epoch) == [-2, 0, 1, 2, 3, -1]
    assert kept() == kept("calm") == [(5, False), (10, False), (15, False), (20, True), (20, False)]
    fit(by_epochs, name="extended", skips=skips, epochs=2)
    extended = fit(by_epochs, 3, "extended", {"allow_changes": True}, skips=skips)
    assert extended.return_value == calm
    assert list(extended.metrics_dataframe.epoch) == [-2, 0, 1, 2, 3, -1]


def test_phases_freezing_and_wrapped_loaders_are_exact():
    def loop(config):
        import torch
        from torch.utils.data import DataLoader
        from tqdm import tqdm

        from tests.state import kit

        net = kit.network()
        model = prepare_model(net, parallel_strategy_kwargs={"gradient_as_bucket_view": True})
        optimizer = torch.optim.Adam(net[-1].parameters(), lr=0.01)
        seen, fault = torch.zeros(5000), kit.Faults(config.get("faults", []))
        state = fault.state = State(model=model, optimizer=optimizer, own={"seen": seen})
        loader = tqdm(prepare_data_loader(DataLoader(kit.Noisy(), 4, shuffle=True)), disable=True)
        for last, layer in ((3, net[0]), (11, net[1])):
            for batch in state.batches(loader):
                model.zero_grad(set_to_none=False)
                kit.loss_of(model, batch).backward()
                fault("end")
                optimizer.step()
                seen[batch[2]] += 1
                if state.step == 5:
                    net[1].eval()
                    optimizer.add_param_group({"params": net[4].parameters(), "lr": 0.1})
                if state.step == last:
                    break
            optimizer.add_param_group({"params": layer.parameters()})
        return all_gather([state.step, kit.digest(net.state_dict(), seen)])

    faults = [[0, 2, "end"], [1, 5, "end"], [2, 8, "end"]]
    assert fit(loop, faults=faults).return_value == fit(loop, name="calm").return_value


def test_a_loop_cut_short_by_islice_is_saved_at_the_end():
    def loop():
        for _ in itertools.islice(State().batches(range(9)), 4):
            pass

    fit(loop, 2)
    assert kept() == [(4, True)]


def test_a_report_before_the_end_of_its_step_is_not_gone_on_from():
    def loop(config):
        counts = {"late": 0}
        kit, model, optimizer, state, fault = set_up(config, counts=counts)
        for batch in state.batches([kit.Noisy().x[:4]] * 5, epochs=2):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if state.step % 3 == 2:
                state.report({"step": state.step})
                fault("reported")
            counts["late"] += 1
        return kit.digest(model.state_dict()), counts

    faults = [[0, 2, "reported"], [0, 8, "reported"]]
    assert fit(loop, 1, faults=faults).return_value == fit(loop, 1, "calm").return_value


def test_a_loop_that_was_left_stays_left_and_an_exception_is_no_break():
    def loop(config):
        from tqdm import tqdm

        kit, model, optimizer, state, fault = set_up(config)
        bar = tqdm(state.batches([(x := kit.Noisy().x[:4], x[:, :1])] * 5), disable=True)
        for _, batch in enumerate(bar):
            kit.loss_of(model, batch).backward()
            optimizer.step()
            fault("updated")
            optimizer.zero_grad()
            if state.step == config["last"]:
                break
        fault("after")
        train.report({}, saved(export="mine"))
        return state.step, state.epoch, kit.digest(model.state_dict())

    calm = fit(loop, 2, "calm", last=7)
    assert calm.return_value[:2] == [8, 1]
    assert contents(calm.checkpoint) == {"export": "mine"}
    faults = [["all", 3, "updated", "raise"], [1, 8, "after"]]
    more = {"retry_on": [ValueError], "allow_changes": True}
    assert fit(loop, 2, settings=more, last=7, faults=faults).return_value == calm.return_value
    assert fit(loop, 2, settings=more, last=9, faults=faults).return_value[0] == 10


def test_a_rank_that_leaves_alone_is_an_error_and_no_hang():
    def loop():
        state = State()
        for _ in state.batches(range(9)):
            if state.step == 3 and rank() == 1:
                break

    with pytest.raises(train.TrainingFailedError, match="only rank 1 left State's loop at step 4"):
        fit(loop, 2)


SCRIPT = """
import os, signal, sys
import torch
from runward import train
from runward.train.torch import State, prepare_data_loader, prepare_model

torch.manual_seed(0)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = prepare_model(torch.nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = prepare_data_loader(torch.utils.data.DataLoader(torch.randn(24, 3), 2, shuffle=True))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
state = State(model=model, optimizer=optimizer)
for batch in state.batches(loader, epochs=3):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    fault = {3: signal.SIGKILL, 6: signal.SIGUSR1}.get(state.step)
    if fault and sys.argv[1:] and os.environ["RANK"] == "1" and not os.path.exists(fault.name):
        open(fault.name, "w").close()
        os.kill(os.getpid(), fault)
    optimizer.zero_grad()
    train.report({"loss": loss})
state.report({"weight": model.state_dict().popitem()[1].item()})
"""


def test_a_script_is_rescued_under_run_and_saves_nothing_under_plain_python(lab):
    assert "State saves nothing here" in lab.python(SCRIPT).output
    assert not lab.storage.exists()
    lab.cli("run", "--nproc-per-node", 3, "--name", "calm", "main.py")
    lab.cli("run", "--nproc-per-node", 3, "--name", "run", "main.py", "upset")
    assert export()["metrics"] == export("calm")["metrics"]
    assert [each["checkpoint"][-6:] for each in export()["attempts"][1:]] == ["step_3", "step_6"]


def test_trials_are_rescued_and_automatic_saves_are_no_reports_to_a_scheduler():
    faults = [[0, 2, "backward"]]
    tuner = tune.Tuner(
        trainer(workers=2, faults=faults, report_every=2, save_every=1),
        param_space={"train_loop_config": {"lr": tune.grid_search([0.01, 0.02])}},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=train.RunConfig(name="sweep", stop={"training_iteration": 6}),
    )
    for result in tuner.fit():
        assert list(result.metrics_dataframe.step) == list(range(6))
        assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 3, 5]
        assert result.checkpoint == result.best_checkpoints[-1][0]
