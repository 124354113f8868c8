import os
import time
from pathlib import Path

import pytest

from runward import train
from runward.backends import Local
from support import eventually, is_alive
from tests.train.kit import (
    contents,
    die,
    fit,
    is_open,
    open_gate,
    pass_gate,
    rank,
    saved,
    start,
    start_stubborn_child,
    statuses,
)


def validated(count):
    def loop():
        for step in range(count):
            train.report({"step": step}, saved(step=step), validation=True)

    return loop


def test_validation_has_its_own_process_and_training_goes_on_beside_it(capsys):
    def loop():
        train.report({"loss": 1}, saved(), validation=True)
        pass_gate("validating")
        train.report({"loss": 0}, saved())
        open_gate("trained")
        return os.getpid()

    def validate(checkpoint):
        open_gate("validating", os.getpid())
        pass_gate("trained")
        return {"accuracy": 0.5}

    result = fit(loop, validate=validate)
    assert int(pass_gate("validating")) not in (os.getpid(), result.return_value)
    assert [m for _, m in result.best_checkpoints] == [{"loss": 1, "accuracy": 0.5}, {"loss": 0}]
    started, ended = (x for x in capsys.readouterr().err.splitlines() if "runward: valid" in x)
    assert started == "runward: validating checkpoint_000000"
    assert ended.startswith("runward: validated checkpoint_000000 in ")
    assert ended.endswith(": accuracy=0.5")


def test_no_more_than_max_in_flight_run_at_once():
    def validate(checkpoint):
        step = contents(checkpoint)["step"]
        open_gate(f"began-{step}", is_open("end-1"))
        pass_gate(f"end-{step}")
        return {}

    run = start(validated(3), validate=validate, max_in_flight=2)
    assert [pass_gate("began-0"), pass_gate("began-1")] == ["False", "False"]
    eventually(lambda: run.export()["detail"] == "workers done, 3 validations pending")
    assert Path(run.path, "controller.log").read_text().count("validating") == 2
    open_gate("end-1")
    assert pass_gate("began-2") == "True"
    assert statuses(run) == ["PENDING_VALIDATION", "VALIDATED", "PENDING_VALIDATION"]
    open_gate("end-0")
    open_gate("end-2")
    assert run.wait() == "FINISHED"


@pytest.mark.parametrize("askers", [{1}, {0, 1, 2}])
def test_whoever_asks_the_merged_checkpoint_is_validated_once(askers, capsys):
    def loop():
        checkpoint = saved(**{f"rank{rank()}": 1}) if rank() != 1 else None
        train.report({}, checkpoint, validation=rank() in askers)

    result = fit(loop, 3, validate=lambda c: print("called") or {"files": sorted(contents(c))})
    assert result.best_checkpoints[0][1] == {"files": ["rank0", "rank2"]}
    assert capsys.readouterr().out == "[validation 0] called\n"


def test_a_reports_keywords_override_the_runs():
    def loop():
        train.report({}, saved(), validation=True)
        train.report({}, saved(), validation=train.ValidationTaskConfig({"b": lambda: 3}))

    def validate(checkpoint, a, b):
        return {"a": a, "b": b()}

    result = fit(loop, validate=validate, fn_kwargs={"a": 1, "b": lambda: 2})
    assert [m for _, m in result.best_checkpoints] == [{"a": 1, "b": 2}, {"a": 1, "b": 3}]


@pytest.mark.parametrize(
    ("mishap", "told"),
    [
        (lambda: {}["oops"], "KeyError: 'oops'"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: 0.5, "must return a dict of metrics, not float"),
        (lambda: {"model": object()}, "the metric 'model' can't be stored"),
        (lambda: train.report({}), "can't be used in a validation"),
    ],
)
def test_a_failed_validation_marks_only_its_checkpoint_and_is_told_once(lab, capsys, mishap, told):
    result = fit(validated(3), validate=lambda c: mishap() if contents(c)["step"] == "1" else {})
    assert (result.status, result.error) == ("FINISHED", None)
    assert told in str(result.validation_failures["checkpoint_000001"])
    printed = capsys.readouterr().err
    assert sum(told in line and "lambda" not in line for line in printed.splitlines()) == 1
    assert "2 validated, 1 failed (see error.txt for checkpoint_000001)" in printed
    assert told in Path(result.path, "error.txt").read_text()
    exported = [checkpoint["status"] for checkpoint in lab.export("run")["checkpoints"]]
    assert exported == ["VALIDATED", "VALIDATION_FAILED", "VALIDATED"]


def test_validations_that_fail_alike_share_one_traceback(capsys):
    result = fit(validated(3), validate=lambda _: 1 / 0)
    assert len(result.validation_failures) == 3
    assert capsys.readouterr().err.count("Traceback") == 1


def test_a_validation_that_is_always_killed_is_given_up():
    result = fit(validated(1), validate=lambda _: die())
    assert result.status == "FINISHED"
    assert result.validation_failures["checkpoint_000000"].signal == "SIGKILL"


def test_a_validation_that_takes_too_long_is_stopped(lab, capsys):
    def loop():
        train.report({}, saved(slow=1), validation=train.ValidationTaskConfig(timeout_s=0.2))
        train.report({}, saved(), validation=True)

    result = fit(loop, validate=lambda c: time.sleep(600) if contents(c) else {}, timeout_s=600)
    assert str(result.validation_failures["checkpoint_000000"]) == "timed out after 0.2 s"
    assert "1 validated, 1 timed out" in capsys.readouterr().err
    assert lab.export("run")["checkpoints"][0]["status"] == "VALIDATION_TIMEOUT"
    assert lab.processes() == []


def test_a_validations_descendants_end_with_it():
    result = fit(
        validated(1),
        validate=lambda _: {"pid": start_stubborn_child("child")},
        backend=Local(grace_period_s=0.2),
    )
    assert not is_alive(result.best_checkpoints[0][1]["pid"])


def test_a_worker_can_wait_for_validations_or_not():
    def loop():
        train.report({}, saved(), validation=True)
        seen = train.get_all_reported_checkpoints(train.CheckpointConsistencyMode.COMMITTED)
        seen += train.get_all_reported_checkpoints(timeout_s=0.05)
        open_gate("asked")
        seen += train.get_all_reported_checkpoints()
        return [[reported.status.value, reported.metrics] for reported in seen]

    result = fit(loop, validate=lambda _: {"gate": pass_gate("asked")})
    assert result.return_value == [*[["PENDING_VALIDATION", {}]] * 2, ["VALIDATED", {"gate": ""}]]


def test_a_validation_gets_a_gpu_that_the_workers_do_not_use(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")

    def loop():
        train.report({"worker": os.environ["CUDA_VISIBLE_DEVICES"]}, saved(), validation=True)
        train.get_all_reported_checkpoints()

    result = fit(
        loop,
        use_gpu=True,
        validate=lambda _: {"validation": os.environ["CUDA_VISIBLE_DEVICES"]},
        resources={"GPU": 1},
    )
    assert result.best_checkpoints[0][1] == {"worker": "3", "validation": "4"}


def test_asking_for_validation_needs_a_config_and_a_checkpoint():
    with pytest.raises(train.TrainingFailedError, match="give the trainer a validation_config"):
        fit(validated(1))
    with pytest.raises(train.TrainingFailedError, match="no rank gave a checkpoint"):
        fit(lambda: train.report({}, validation=True), validate=lambda _: {})
