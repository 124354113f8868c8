"""What can be a part, what a changed run keeps, and sharded parts."""

import json
import random
from collections import deque
from pathlib import Path

import pytest

from runward import train
from runward.train.collective import all_gather
from runward.train.torch import State, prepare_data_loader, prepare_model
from support import eventually
from tests.state.runs import fit, kept
from tests.train.kit import die, rank

CHANGED = {"allow_changes": True}


def test_every_kind_of_part_comes_back_in_place_and_to_its_own_rank():
    def loop(config):
        import numpy
        import torch

        from tests.state import kit

        models = {"a": prepare_model(kit.network()), "b": prepare_model(kit.network(4))}
        ema = torch.optim.swa_utils.AveragedModel(models["a"].module)
        alpha = torch.nn.Parameter(torch.ones(()))
        optimizers = [torch.optim.AdamW(each.parameters()) for each in models.values()]
        optimizers.append(torch.optim.SGD([alpha], lr=0.1, momentum=0.9))
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        losses, recent, total = [], deque(maxlen=3), numpy.zeros(2)
        generators = random.Random(rank()), numpy.random.default_rng(1), torch.Generator()
        fault = kit.Faults(config.get("faults", []))
        state = fault.state = State(
            seed=5,
            models=models,
            optimizers=optimizers,
            ema=ema,
            scaler=scaler,
            history={"losses": losses, "alpha": alpha},
            recent=recent,
            total=total,
            **dict(zip(("python", "numpy", "torch"), generators, strict=True)),
        )
        for batch in state.batches([kit.Noisy()[:4]] * 3, max_steps=8):
            total += 1
            for model, optimizer in zip(models.values(), optimizers, strict=False):
                scaler.scale(loss := kit.loss_of(model, batch) * alpha).backward()
                scaler.step(optimizer)
                optimizer.zero_grad()
                fault("between")
            scaler.step(optimizers[2])
            optimizers[2].zero_grad()
            scaler.update()
            ema.update_parameters(models["a"].module)
            losses.append(loss.item())
            draw = torch.rand((), generator=generators[2]).item()
            recent.append(generators[0].random() + generators[1].random() + draw)
        states = [each.state_dict() for each in (*models.values(), *optimizers, ema, scaler)]
        return all_gather(kit.digest(states, losses, list(recent), total.tolist(), alpha))

    calm = fit(loop, name="calm").return_value
    assert len(set(calm)) == 3
    assert fit(loop, faults=[[0, 2, "between"], [2, 5, "between"]]).return_value == calm


def scheduled(config):
    import torch

    schedules = torch.optim.lr_scheduler
    model = torch.nn.Linear(1, config.get("outputs", 1))
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], weight_decay=config["lr"] / 10)
    parts = {
        "model": model,
        "optimizer": optimizer,
        "other": torch.optim.SGD(model.parameters(), config["lr"]),
    }
    scheduler = parts["scheduler"] = schedules.LambdaLR(optimizer, lambda step: step / 10)
    parts = {name: part for name, part in parts.items() if name != config.get("without")}
    state, rates = State(**parts, **config.get("more", {})), []
    for _ in state.batches(range(5), max_steps=config["steps"]):
        group = optimizer.param_groups[0]
        rates.append([group["lr"], group["weight_decay"], parts["other"].param_groups[0]["lr"]])
        optimizer.step()
        scheduler.step()
    return rates


def test_a_changed_learning_rate_wins_and_keeps_its_place_in_the_schedule():
    fit(scheduled, 1, lr=1.0, steps=4)
    rates = fit(scheduled, 1, settings=CHANGED, lr=3.0, steps=6).return_value
    assert rates == [pytest.approx([1.2, 0.3, 3.0]), pytest.approx([1.5, 0.3, 3.0])]


def test_a_schedule_that_is_made_longer_gives_its_own_rates():
    def loop(config):
        import torch

        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])
        rates = []
        for _ in State(optimizer=optimizer, cosine=cosine).batches([0], max_steps=config["steps"]):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            cosine.step()
        return rates

    fit(loop, 1, steps=3)
    assert fit(loop, 1, settings=CHANGED, steps=6).return_value == pytest.approx(
        [0.5, 0.25, 0.0669873]
    )


def test_a_part_that_is_missing_new_or_of_another_shape_is_named():
    fit(scheduled, 1, lr=1.0, steps=2)
    for change, message in [
        ({"without": "scheduler"}, "the part 'scheduler' of autosave_000000_step_2 is missing"),
        ({"more": {"extra": []}}, "the part 'extra' is new"),
        (
            {"outputs": 2},
            r"'model' doesn't fit autosave_000000_step_2: weight has the shape \(2, 1\), and had",
        ),
    ]:
        with pytest.raises(train.TrainingFailedError, match=message):
            fit(scheduled, 1, settings=CHANGED, lr=1.0, steps=3, **change)
    assert kept() == [(2, True)]


def test_bad_arguments_are_refused_with_their_cause():
    def loop():
        import torch

        def refusal(action):
            with pytest.raises(ValueError, match=r"\w") as caught:
                action()
            return str(caught.value)

        said = [
            refusal(lambda k=k: State(**k))
            for k in ({"best": 0.5}, {"save_every": "10"}, {"save_every": 0}, {"seed": -1})
        ]
        state = State(model=torch.nn.Linear(1, 1))
        said += [refusal(State), refusal(lambda: list(state.batches(iter([1]), epochs=2)))]
        list(state.batches([1], epochs=2))
        return [*said, refusal(lambda: list(state.batches([1], epochs=2)))]

    causes = ["put it in a dict", "has no unit", "at least 1", "at least 0", "a run has one State"]
    causes += ["an earlier epoch has used up", "epochs=state.epoch + 1"]
    for cause, said in zip(causes, fit(loop, 1).return_value, strict=True):
        assert cause in said


@pytest.mark.parametrize("trouble", ["nan", "hardware"])
def test_the_checkpoint_before_a_suspect_one_is_kept(trouble):
    def loop():
        import torch

        from tests.state.kit import is_first

        model = torch.nn.Linear(1, 1)
        state = State(model=model, save_every=3)
        manifests = Path(train.get_context().get_trial_dir(), "manifests")

        def has_saved():
            return any(manifests.glob(f"*_step_{state.step - 1}.json"))

        for _ in state.batches(range(20), epochs=1):
            if state.step in (4, 7):  # A save that is due is put off while another is under way.
                eventually(has_saved)
            if state.step == 7 and trouble == "nan":
                model.weight.data.fill_(torch.nan)
            if state.step == 8 and trouble == "hardware" and is_first():
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    fit(loop, 1)
    assert kept() == [(6, True), (20, True)]


def test_a_smaller_batch_skips_no_item():
    def loop(config):
        from torch.utils.data import DataLoader

        loader = prepare_data_loader(DataLoader(range(48), config["batch"], shuffle=True))
        state = State()
        limits = {"epochs": 1, "max_steps": config["steps"]}
        seen = [x for batch in state.batches(loader, **limits) for x in batch.tolist()]
        return [x for own in all_gather(seen) for x in own]

    first = fit(loop, 2, batch=4, steps=3).return_value
    second = fit(loop, 3, settings=CHANGED, batch=2, steps=None).return_value
    assert sorted(first + second) == list(range(48))


def sharded(config):
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    from tests.state import kit

    model = kit.network(norm=config.get("norm", False))
    if config["version"] == 1:
        model = prepare_model(model, parallel_strategy="fsdp")
    else:
        fully_shard(model[0])
        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = State(model=model, optimizer=optimizer, save_every=2)
    loader = DataLoader(kit.Noisy(), 4, shuffle=True, drop_last=True)
    for step in state.steps(loader, max_steps=config["steps"], micro_batches=6):
        for batch in step:
            kit.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if state.step == config.get("dies_at") and rank() == 1 and kit.is_first():
            die()
    with train.get_checkpoint().as_directory() as folder:
        weights = torch.load(Path(folder, "model.pt"), weights_only=True)
    kit.network(norm=config.get("norm", False)).load_state_dict(weights)
    return [x for each in weights.values() for x in each.flatten().tolist()]


@pytest.mark.parametrize("version", [1, 2])
def test_sharded_state_is_exact_and_loads_at_another_size(version, capfd):
    calm = fit(sharded, 3, "calm", version=version, steps=7, norm=True).return_value
    assert "as it is sharded: periodic saves apply" in capfd.readouterr().err
    assert fit(sharded, 3, version=version, steps=7, norm=True, dies_at=5).return_value == calm
    whole = fit(sharded, 3, "whole", version=version, steps=2).return_value
    fit(sharded, 2, "resized", version=version, steps=1)
    resized = fit(sharded, 3, "resized", CHANGED, version=version, steps=2)
    assert resized.return_value == pytest.approx(whole, abs=1e-5)
    assert json.loads(Path(resized.checkpoint.path, "state.json").read_text())["step"] == 2


def test_saves_and_rescues_go_to_a_url(lab):
    settings = {"storage_path": f"local://{lab.path}/far"}
    calm = fit(name="calm", report_every=7).return_value
    upset = fit(
        settings=settings, faults=[[0, 3, "end"], [1, 9, "start"]], report_every=7, save_every=4
    )
    assert upset.return_value == calm
    assert len(list((lab.path / "far/run/checkpoints").iterdir())) == len(kept()) == 3
