import math
import os
from pathlib import Path

import pytest

from runward import train
from support import eventually
from tests.train.kit import contents, fit, open_gate, pass_gate, saved, start, statuses


def steps_on_disk(path):
    return sorted(int(file.read_text()) for file in Path(path).glob("checkpoints/*/step"))


def reporting(scores, **keywords):
    def loop():
        for step, score in enumerate(scores):
            train.report({"step": step, "score": score}, saved(step=step), **keywords)

    return loop


@pytest.mark.parametrize(
    ("scores", "order", "worst_first"),
    [
        ([5, 9, 1, 7, 2], "max", [4, 3, 1]),
        ([5, 9, 1, 7, 2], "min", [4, 2]),
        ([math.nan, 1, math.nan, 2, math.nan], "max", [4, 1, 3]),
        ([math.nan, 1, math.nan, 2, math.nan], "min", [4, 3, 1]),
    ],
)
def test_the_best_and_the_latest_are_kept(scores, order, worst_first):
    result = fit(
        reporting(scores),
        num_to_keep=2,
        checkpoint_score_attribute="score",
        checkpoint_score_order=order,
    )
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == worst_first
    assert steps_on_disk(result.path) == sorted(worst_first)
    assert contents(result.checkpoint) == {"step": "4"}
    assert result.get_best_checkpoint("score", order) == result.best_checkpoints[-1][0]


def test_with_no_metric_the_newest_are_kept():
    assert steps_on_disk(fit(reporting([9, 8, 7, 6]), num_to_keep=2).path) == [2, 3]


def test_a_misspelt_metric_is_pointed_out(capsys):
    result = fit(reporting([1, 2]), checkpoint_score_attribute="scroe")
    assert "no checkpoint has a number for 'scroe'" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="they have score, step"):
        result.get_best_checkpoint("scroe", "max")


def test_checkpoints_wait_for_the_validation_that_ranks_them():
    def validate(checkpoint):
        pass_gate("validate")
        return {"accuracy": [0.1, 0.9, 0.2, 0.3][int(contents(checkpoint)["step"])]}

    run = start(
        reporting([0] * 4, validation=True),
        validate=validate,
        num_to_keep=1,
        checkpoint_score_attribute="accuracy",
    )
    eventually(lambda: statuses(run) == ["PENDING_VALIDATION"] * 4)
    assert steps_on_disk(run.path) == [0, 1, 2, 3]
    open_gate("validate")
    assert steps_on_disk(run.result().path) == [1, 3]


@pytest.mark.parametrize("metric", ["accuracy", None])
def test_failed_validations_never_displace_a_good_checkpoint(metric):
    def validate(checkpoint):
        return {"accuracy": {"0": 0.5}[contents(checkpoint)["step"]]}

    result = fit(
        reporting([0] * 4, validation=True),
        validate=validate,
        num_to_keep=1,
        checkpoint_score_attribute=metric,
    )
    assert steps_on_disk(result.path) == [0, 3]
    assert len(result.validation_failures) == 3


def test_a_checkpoint_stays_while_it_is_read():
    def loop():
        train.report({}, saved(step=0))
        pass_gate("reading")
        train.report({}, saved(step=1))

    run = start(loop, num_to_keep=1)
    (first,) = eventually(lambda: run.export()["checkpoints"])
    checkpoint = train.Checkpoint(first["path"])
    with checkpoint.as_directory() as folder:
        open_gate("reading")
        assert len(run.result().best_checkpoints) == 1
        assert os.listdir(folder) == ["step"]
    assert steps_on_disk(run.path) == [1]
    with pytest.raises(FileNotFoundError, match="may have been deleted"):
        checkpoint.to_directory()


def test_a_score_of_one_item_ranks_as_that_number(lab):
    def loop():
        for loss in (0.1, 0.9, 0.5):
            train.report({"loss": [loss]}, saved())

    result = fit(
        loop, num_to_keep=1, checkpoint_score_attribute="loss", checkpoint_score_order="min"
    )

    assert [metrics["loss"] for _, metrics in result.best_checkpoints] == [[0.5], [0.1]]


def test_a_mistyped_score_is_told_at_the_first_deletion(lab):
    def loop():
        for _ in range(4):
            train.report({"loss": 0.5, "acc": "high"}, saved())

    run = start(loop, num_to_keep=1, checkpoint_score_attribute="acc")
    run.wait()

    assert run.export()["warnings"] == [
        "no checkpoint has a number for 'acc', so the newest are kept; "
        "the last has acc (text), loss"
    ]


def test_a_reader_that_dies_leaves_no_pin(lab):
    def validate(checkpoint):
        with checkpoint.as_directory():
            os._exit(1)

    result = fit(lambda: train.report({}, saved(), validation=True), validate=validate)

    assert os.listdir(Path(result.path, "manifests")) == ["checkpoint_000000.json"]
