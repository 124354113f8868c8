import math
from pathlib import Path

import pytest

from runward import train
from runward.train.collective import all_gather, barrier
from support import eventually
from tests.train.kit import fit, open_gate, pass_gate, rank, saved, start


def test_a_report_of_metrics_waits_for_no_other_rank():
    def loop():
        if rank() == 1:
            pass_gate("reported")
        for step in range(50):
            train.report({"step": step, "rank": rank()})
        open_gate("reported")

    assert fit(loop, 2).metrics == {"step": 49, "rank": 0}


def test_a_report_can_be_read_while_the_worker_goes_on():
    run = start(lambda: (train.report({"loss": 0.5}), pass_gate("end")))
    assert eventually(lambda: run.export()["metrics"]) == {"loss": 0.5}
    open_gate("end")
    assert run.wait() == "FINISHED"


def test_numbers_of_every_kind_come_back_as_plain_ones(lab):
    def loop():
        import numpy as np

        numbers = {"f": np.float32(0.5), "i": np.int64(3), "b": np.True_, "a": np.arange(2)}
        odd = {"nan": np.float32("nan"), "deep": {"inf": [math.inf, -math.inf]}, "no": None}
        train.report(numbers | odd | {"text": "é\n"}, saved())

    result = fit(loop)
    expected = "{'f': 0.5, 'i': 3, 'b': True, 'a': [0, 1], 'nan': nan, "
    expected += "'deep': {'inf': [inf, -inf]}, 'no': None, 'text': 'é\\n'}"
    assert repr(result.metrics) == repr(result.best_checkpoints[0][1]) == expected
    assert lab.export("run")["metrics"]["nan"] == "NaN"


@pytest.mark.parametrize("value", [2**100, "caf\udce9"], ids=["huge integer", "undecodable name"])
def test_a_value_that_is_awkward_to_store_does_not_end_the_run(value):
    def loop(config):
        train.report(config, saved(), validation=True)
        return config

    result = fit(loop, config={"value": value}, validate=lambda _: {"again": value})
    assert result.status == "FINISHED"
    assert result.best_checkpoints[0][1].keys() == {"value", "again"}


def test_the_whole_history_is_kept():
    def loop():
        metrics = {}
        for metrics["step"] in range(5000):
            train.report(metrics)

    result = fit(loop, 2)
    assert result.metrics_dataframe["step"].tolist() == list(range(5000))
    assert len(Path(result.path, "metrics", "rank-1.jsonl").read_text().splitlines()) == 5000


def test_a_refused_report_says_why_and_does_not_count():
    def loop():
        Path("file").touch()
        messages = []
        for arguments in (
            {"metrics": 0.5},
            {"metrics": {"model": object()}},
            {"metrics": {"text": "x" * 2**20}},
            {"checkpoint": "folder"},
            {"checkpoint": train.Checkpoint("missing")},
            {"checkpoint": train.Checkpoint("file")},
            {"checkpoint": train.Checkpoint(".")},
            {"checkpoint": saved(), "checkpoint_dir_name": "../out"},
            {"checkpoint": saved(), "checkpoint_upload_fn": print},
            {"checkpoint": saved(), "validation": {"split": "test"}},
        ):
            try:
                rank() or train.report(**{"metrics": {}, **arguments})
            except (TypeError, ValueError) as error:
                messages.append(str(error))
        train.report({"ok": True}, saved())
        return messages

    result = fit(loop, 2, validate=lambda _: {})
    reasons = (
        "metrics must be a dict, not float",
        "the metric 'model' can't be stored",
        "must fit in 1 MiB",
        "checkpoint must be a Checkpoint, not str",
        "missing does not exist",
        "file is a file",
        "holds the run's own files",
        "one path component",
        "write the files with NO_UPLOAD",
        "validation must be True or a ValidationTaskConfig, not dict",
    )
    for reason, message in zip(reasons, result.return_value, strict=True):
        assert reason in message
    assert result.best_checkpoints == [(result.checkpoint, {"ok": True})]


@pytest.mark.parametrize("then", ["return", "barrier"])
@pytest.mark.parametrize("with_files", [False, True])
def test_ranks_that_disagree_on_reports_are_named(then, with_files):
    def loop():
        train.report({})
        if rank() == 1:
            train.report({}, saved() if with_files else None)
        if then == "barrier":
            barrier()

    with pytest.raises(train.TrainingFailedError) as caught:
        fit(loop, 3)
    assert caught.value.exit_code.name == "RANKS_DISAGREE"
    assert "disagree on the number of reports" in str(caught.value)
    assert "rank 1 made 2 reports" in str(caught.value)


def test_an_extra_report_never_pairs_the_wrong_shards(lab):
    def loop():
        if rank() == 0:
            train.report({})
        for step in range(3):
            train.report({}, saved(**{f"rank{rank()}": step}))

    with pytest.raises(train.TrainingFailedError, match="the shards of report 2 don't match"):
        fit(loop, 2)
    assert list(lab.storage.glob("run/checkpoints/*/rank0")) == []


def test_a_rank_that_may_only_be_slow_gets_a_warning():
    def loop():
        if rank() == 1:
            pass_gate("warned")
        train.report({}, saved())

    run = start(loop, 2)
    (warning,) = eventually(lambda: run.export()["warnings"])
    assert "rank 0 made 1 report, rank 1 made 0 reports" in warning
    open_gate("warned")
    assert run.wait() == "FINISHED"


def test_ranks_in_different_collectives_are_named():
    with pytest.raises(train.TrainingFailedError) as caught:
        fit(lambda: all_gather(1) if rank() else barrier(), 2)
    for word in ("barrier", "all_gather", "rank 0", "rank 1"):
        assert word in str(caught.value)
