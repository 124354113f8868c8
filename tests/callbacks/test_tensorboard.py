import math
import sys
from pathlib import Path

import pytest

from runward import train
from support import eventually
from tests.callbacks.test_stored import kill_controller
from tests.train.kit import contents, die, fit, open_gate, pass_gate, saved, start


def curves(folder):
    """By log and tag, the steps and values that TensorBoard would plot."""
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    reader = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    return {
        f"{log}: {tag}": [(e.step, e.tensor_proto.float_val[0]) for e in reader.Tensors(log, tag)]
        for log, tags in reader.PluginRunToTagToContent("scalars").items()
        for tag in tags
    }


def test_a_restart_replaces_the_steps_it_went_back_over_and_validations_keep_their_steps():
    class Doorman(train.UserCallback):
        def after_validation(self, run_context, **_):
            open_gate(f"validated-{run_context.report}")

    def work():
        if train.get_checkpoint() is None:
            train.report({"loss": 8, "note": "text"}, saved(step=1), validation=True)
            train.report({"loss": 7})
            train.report({"loss": 6})
            die()
        train.report({"loss": 0.5, "grad": {"norm": math.inf}}, saved(step=2), validation=True)

    def validate(checkpoint):
        if (step := int(contents(checkpoint)["step"])) == 1:
            pass_gate("validated-2")
        return {"loss": step / 4}

    callbacks = [train.TensorBoardCallback(), Doorman()]
    result = fit(work, validate=validate, max_in_flight=2, callbacks=callbacks)
    assert curves(Path(result.path, "tensorboard")) == {
        "train: loss": [(1, 8), (2, 0.5)],
        "train: grad/norm": [(2, math.inf)],
        "validation: loss": [(1, 0.25), (2, 0.5)],
    }


def test_validations_that_overtook_one_keep_their_points_when_it_runs_after_a_resume(lab):
    def work():
        if train.get_checkpoint() is None:
            for step in (1, 2, 3):
                train.report({}, saved(step=step), validation=True)
            pass_gate("resumed")
        train.report({})

    def validate(checkpoint):
        if (step := int(contents(checkpoint)["step"])) == 1:
            pass_gate("resumed")
        return {"loss": step}

    run = start(work, validate=validate, max_in_flight=2, callbacks=[train.TensorBoardCallback()])
    folder = Path(run.path, "tensorboard")
    eventually(lambda: curves(folder).get("validation: loss") == [(2, 2), (3, 3)])
    kill_controller(lab)
    open_gate("resumed")
    run.resume()
    assert curves(folder)["validation: loss"] == [(1, 1), (2, 2), (3, 3)]


def test_a_second_fit_carries_the_curve_on():
    board = train.TensorBoardCallback("board")
    fit(lambda: (train.report({"x": 1}, saved(a=1)), train.report({"x": 2})), callbacks=[board])
    again = {"callbacks": [board], "allow_changes": True}
    fit(lambda: (train.report({"x": 3}), train.report({"x": 4})), **again)
    assert curves("board") == {"run/train: x": [(1, 1), (2, 3), (3, 4)]}


def test_each_trial_has_its_log_and_no_framework_is_imported(lab):
    for framework in ("torch", "tensorflow"):
        lab.write("open('imported', 'w').close()", f"{framework}.py")
    lab.python("""
        import sys
        from runward import train, tune

        board = train.TensorBoardCallback("board")
        assert "tensorboard" not in sys.modules
        tune.Tuner(
            lambda config: {"score": config["x"]},
            param_space={"x": tune.grid_search([2, 3])},
            run_config=tune.RunConfig(name="sweep", callbacks=[board]),
        ).fit()
    """)
    assert not Path("imported").exists()
    assert curves("board") == {
        "sweep/trial_00000/train: score": [(1, 2)],
        "sweep/trial_00001/train: score": [(1, 3)],
    }


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ValueError, match=r'checkout .* pip install "\.\[tensorboard\]"'):
        train.TensorBoardCallback()
