"""A `State` that goes on from another run's, with other settings."""

import pytest

from runward import train
from runward.backends import Local
from runward.train.torch import State, TorchTrainer

pytestmark = pytest.mark.usefixtures("lab")


def fit(loop, name, config, **settings):
    run_config = train.RunConfig(name, **settings)
    return TorchTrainer(loop, train_loop_config=config, run_config=run_config).fit().return_value


def draws(config):
    """For each step: its item, and a draw of the loader's, the step's and the code's generator."""
    import random

    import torch

    from tests.state.kit import is_first
    from tests.train.kit import die

    seed, is_given = config["seed"], config.get("is_given")
    if seed is not None and not is_given:
        torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(
        range(12), shuffle=True, collate_fn=lambda items: [*items, random.random()]
    )
    seen, own = [], random.Random(seed)
    state = State(seen=seen, own=own, seed=seed if is_given else None, save_every=1)
    for batch in state.batches(loader, max_steps=config["steps"]):
        if state.step in config.get("dies_at", ()) and is_first(state.step):
            die()
        seen.append([*batch, random.random(), own.random()])
    return seen


@pytest.mark.parametrize("is_given", [False, True])
def test_a_new_seed_wins_from_the_next_step_and_the_epoch_still_has_each_item_once(is_given):
    def run(name, seed, steps=15, dies_at=(), **settings):
        config = {"seed": seed, "steps": steps, "is_given": is_given, "dies_at": dies_at}
        return fit(draws, name, config, **settings)

    run("base", 0, steps=3)
    same, other = run("same", 0, start_from="base"), run("other", 1, start_from="base")
    assert other[:3] == same[:3]
    orders = [[step[0] for step in each[:12]] for each in (same, other)]
    assert orders[0] != orders[1]
    assert sorted(orders[1]) == list(range(12))
    assert not {x for step in same[3:] for x in step[1:]} & {x for step in other for x in step[1:]}
    if not is_given:
        assert same == run("plain", 0)
        assert run("killed", 1, dies_at=(3, 7), start_from="base") == other
        assert run("base", 1, allow_changes=["seed", "steps"]) == other


def test_code_that_gives_no_seed_keeps_the_source_s_in_a_new_interpreter_too():
    longer = {"seed": None, "steps": 6}
    fit(draws, "base", longer | {"steps": 3})
    fork = fit(draws, "fork", longer, start_from="base", backend=Local(start_method="spawn"))
    assert fork == fit(draws, "base", longer, allow_changes=["steps"])


def epochs(config):
    state = State()
    if config["form"] == "one loop":
        list(state.batches([1, 2], epochs=config["epochs"]))
    elif config["form"] == "a loop for each":
        for epoch in range(state.epoch, config["epochs"]):
            list(state.batches([1, 2], epochs=epoch + 1))
    return state.step


def test_a_fork_with_no_step_left_fails_unless_it_never_meant_to_train():
    def run(name, form, count, **settings):
        return fit(epochs, name, {"form": form, "epochs": count}, **settings)

    run("base", "a loop for each", 3)
    idle = [("one loop", 3), ("one loop", 1), ("a loop for each", 3), ("a loop for each", 1)]
    for number, (form, count) in enumerate(idle):
        with pytest.raises(Exception, match=r"no step was left.*6 steps.*start_parts"):
            run(f"idle-{number}", form, count, start_from="base")
    assert run("evaluated", "no loop", 3, start_from="base") == 6
    assert run("no-epochs", "one loop", 0, start_from="base") == 6
    assert [run("more", "a loop for each", 4, start_from="base") for _ in range(2)] == [8, 8]
