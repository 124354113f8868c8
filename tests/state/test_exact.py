"""A fault changes no bit, and costs one step."""

import os
import signal

import pytest

from runward import train
from support import eventually
from tests.state.runs import export, fit, kept, logged, made_again, trainer

POINTS = ["start", "forward", "backward", "before update", "updated", "end"]


def deaths(workers):
    """Rank 0 and another, each at every point, and one after the loop."""
    ranks = [0] * len(POINTS) + [1 + at % (workers - 1) for at in range(len(POINTS))]
    return [[rank, step + 2, POINTS[step % len(POINTS)]] for step, rank in enumerate(ranks)]


@pytest.mark.parametrize(("workers", "loader_workers"), [(3, 2), (4, 0)])
def test_any_rank_may_die_at_any_point(workers, loader_workers):
    calm = fit(workers=workers, name="calm")
    steps = calm.return_value[0][1]
    faults = [*deaths(workers), [1, steps, "after"]]
    upset = fit(workers=workers, faults=faults, loader_workers=loader_workers)
    assert upset.return_value == calm.return_value
    assert len(export()["attempts"]) == len(faults) + 1
    assert all(made_again(rank) <= len(faults) - 1 for rank in range(workers))
    assert list(upset.metrics_dataframe.loss) == list(calm.metrics_dataframe.loss)
    assert kept() == kept("calm") == [(steps, True)]
    assert upset.best_checkpoints == []


def test_a_state_too_large_to_copy_after_each_step_is_rescued_too():
    large = {"width": 1024, "has_own": False}
    calm = fit(name="calm", **large)
    assert fit(faults=deaths(3), **large).return_value == calm.return_value
    assert all(made_again(rank) <= len(deaths(3)) for rank in range(3))


def test_with_no_survivor_the_last_periodic_save_stands_and_skipped_batches_are_not_loaded():
    calm = fit(workers=1, name="calm", epochs=1)
    upset = fit(workers=1, epochs=1, save_every=3, faults=[[0, 9, "updated"]])
    assert upset.return_value == calm.return_value
    resumed_at = logged("begun")[10]
    assert resumed_at in (6, 9)  # The second may not have been written yet.
    assert logged("loaded")[40:] == logged("loaded", run="calm")[4 * resumed_at :]


@pytest.mark.parametrize(
    ("workers", "who", "point"), [(1, 0, "end"), (3, 2, "forward"), (3, "all", "updated")]
)
def test_a_bug_loses_no_completed_step(workers, who, point):
    faults = [[who, 7, point, "raise"]]
    with pytest.raises(train.TrainingFailedError, match="ValueError: a bug"):
        fit(workers=workers, faults=faults)
    assert kept() == [(7, True)]
    calm = fit(workers=workers, name="calm")
    assert fit(workers=workers, faults=faults).return_value == calm.return_value
    assert made_again(0) == 1


def test_a_torn_state_is_never_saved(capfd):
    faults = [["all", 7, "updated", "raise"]]
    with pytest.raises(train.TrainingFailedError):
        fit(workers=2, faults=faults, width=1024, save_every=4)
    assert kept() == [(4, True)]
    assert "the state after step 7 is lost, as no worker still held" in capfd.readouterr().err


def test_a_warning_costs_no_step_and_an_abort_at_most_one():
    calm = fit(name="calm", epochs=20)
    run = trainer(epochs=20).start()
    eventually(lambda: len(logged("begun")) > 5)
    worker = eventually(lambda: export()["attempts"][0]["workers"])[1]
    os.kill(worker["pid"], signal.SIGUSR1)
    eventually(lambda: len(export()["attempts"]) == 2)
    begun = len(logged("begun"))
    eventually(lambda: len(logged("begun")) > begun + 5)
    assert made_again(0) == 0
    run.abort()
    assert fit(epochs=20).return_value == calm.return_value
    assert made_again(0) <= 1


def test_reported_checkpoints_are_those_of_an_undisturbed_run():
    def validate(checkpoint):
        import torch

        weights = torch.load(f"{checkpoint.path}/model.pt", weights_only=True)
        return {"size": weights["0.weight"].abs().sum().item()}

    scored = {"checkpoint_score_attribute": "size", "checkpoint_score_order": "max"}
    settings = {"validate": validate, "num_to_keep": 2, **scored}
    common = {"settings": settings, "report_every": 3, "validates": True, "save_every": 2}
    faults = [[1, 5, "end"], [0, 8, "end"], [2, 10, "backward"], ["all", 11, "end"]]
    calm, upset = fit(name="calm", **common), fit(faults=faults, **common)
    assert upset.return_value == calm.return_value
    assert [m for _, m in upset.best_checkpoints] == [m for _, m in calm.best_checkpoints]
    assert list(upset.metrics_dataframe.step) == list(range(20))
    assert kept() == kept("calm")
    assert [step for step, is_automatic in kept() if is_automatic] == [20]
