from pathlib import Path

import pytest

from runward import runs, train, tune
from tests.callbacks.kit import Recorder
from tests.train.kit import contents, die, fit, open_gate, pass_gate, rank, saved

BEGINNING = ["INITIALIZING", "SCHEDULING", "RUNNING"]


def test_each_report_comes_once_with_every_ranks_metrics_and_its_checkpoint(lab):
    modes = [None, *train.CheckpointUploadMode]
    outside = saved(step=3)

    def work():
        for step in range(300):
            if not (mode := modes[step] if step < len(modes) else None):
                train.report({"step": step, "rank": rank(), "loss": float("inf")})
            else:
                files = outside if mode.name == "NO_UPLOAD" else saved(step=step)
                train.report({"step": step}, files, checkpoint_upload_mode=mode)

    seen = Recorder()
    fit(work, 2, config={"lr": 0.1}, callbacks=[seen])
    assert seen.story == [*BEGINNING, *(f"report 1.{n}" for n in range(1, 301)), "FINISHED"]
    context, metrics, _ = seen.of("report")[0]
    assert metrics == [{"step": 0, "rank": r, "loss": float("inf")} for r in (0, 1)]
    carried = {m[0]["step"]: contents(c) for _, m, c in seen.of("report") if c}
    assert carried == {step: {"step": str(step)} for step in (1, 2, 3)}
    assert (context.name, context.trial, context.path) == ("run", None, runs.get("run").path)
    assert context.train_loop_config == {"lr": 0.1}
    assert context.scaling_config == train.ScalingConfig(2)
    assert context.get_run_config().storage_path == str(lab.storage)


def test_a_report_is_told_without_waiting_for_the_next():
    class Doorman(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            open_gate(f"heard-{run_context.report}", bool(checkpoint))

    def work():
        train.report({})
        first = pass_gate("heard-1")
        train.report({}, saved(step=2))
        return first, pass_gate("heard-2")

    assert fit(work, callbacks=[Doorman()]).return_value == ["False", "True"]


def test_a_failure_follows_its_attempts_reports_and_the_last_status_comes_though_fit_raises():
    def work():
        if train.get_checkpoint() is None:
            train.report({}, saved(step=1))
            train.report({})
            train.collective.barrier()
            if rank() == 0:
                train.report({"only": "rank 0 gets this far"})
                die()
            pass_gate("never")
        train.report({})
        train.collective.barrier()
        if rank() == 1:
            raise ValueError("bad shape")

    seen = Recorder()
    with pytest.raises(train.TrainingFailedError):
        fit(work, 2, callbacks=[seen])
    assert seen.story == [
        *BEGINNING,
        *["report 1.1", "report 1.2", "exception 1", "RESTARTING", "SCHEDULING", "RUNNING"],
        *["report 2.2", "exception 2", "ERRORED"],
    ]
    (_, lost), (_, raised) = seen.of("exception")
    assert {rank: error.failure.signal for rank, error in lost.items()} == {0: "SIGKILL"}
    assert {rank: str(error) for rank, error in raised.items()} == {1: "ValueError: bad shape"}
    assert isinstance(raised[1], Exception)
    assert "rank 1 raised ValueError: bad shape" in seen.of("status")[-1][2]


def test_validations_are_told_with_their_checkpoint_and_report():
    def work():
        for divisor in (4, 0):
            train.report({"loss": 1}, saved(divisor=divisor), validation=True)

    seen = Recorder()
    fit(work, validate=lambda c: {"score": 1 / int(contents(c)["divisor"])}, callbacks=[seen])
    assert [
        (context.report, metrics, Path(checkpoint.path).name, error and error.failure.type)
        for context, metrics, checkpoint, error in seen.of("validation")
    ] == [
        (1, {"score": 0.25}, "checkpoint_000000", None),
        (2, {}, "checkpoint_000001", "ZeroDivisionError"),
    ]
    assert [status for _, status, _ in seen.of("status")] == [*BEGINNING, "FINISHED"]


def test_in_a_sweep_each_call_says_which_trial():
    seen = Recorder()
    tune.Tuner(
        lambda config: tune.report({"score": 1 / config["x"]}),
        param_space={"x": tune.grid_search([2, 0])},
        run_config=tune.RunConfig(name="sweep", callbacks=[seen]),
    ).fit()
    stories = {}
    for word, (_, context, *_) in zip(seen.story, seen.calls, strict=True):
        stories.setdefault(context.trial, []).append(word)
    assert stories == {
        None: [*BEGINNING, runs.get("sweep").status],
        "trial_00000": [*BEGINNING, "report 1.1", "FINISHED"],
        "trial_00001": [*BEGINNING, "exception 1", "ERRORED"],
    }
    [(context, metrics, _)] = seen.of("report")
    assert (context.name, context.train_loop_config) == ("sweep/trial_00000", {"x": 2})
    assert metrics == [{"score": 0.5}]
    assert len({call[1].run_id for call in seen.calls}) == 3
    _, last, _, detail = seen.calls[-1]
    assert last.trial is None
    assert detail == runs.get("sweep").export()["detail"]


class ForRayTune:
    def on_trial_result(self, iteration, trials, trial, result, **info): ...


class ForRayTrain:
    def after_report(self, run_context, metrics, checkpoint): ...


class Misnamed(train.UserCallback):
    def after_exception(self, context, errors): ...


class Awaiting(train.UserCallback):
    async def after_report(self, **_): ...


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (Recorder(), "must be a list"),
        ([Recorder], r"not the class: Recorder\(\)"),
        ([print], "print> is not one"),
        ([ForRayTune()], "derive ForRayTune from runward.tune.Callback"),
        ([ForRayTrain()], "derive ForRayTrain from runward.train.UserCallback"),
        ([Misnamed()], "after_exception must take the keywords run_context, worker_exceptions"),
        ([Awaiting()], "after_report can't be async"),
    ],
)
def test_what_could_not_be_called_is_refused(callbacks, message):
    with pytest.raises(ValueError, match=message):
        train.RunConfig(callbacks=callbacks)
