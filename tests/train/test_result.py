import math
import pickle

import pytest

from runward import runs, train
from tests.train.kit import contents, fit, open_gate, pass_gate, saved, start


def read_elsewhere(lab):
    lab.python("""
        import pickle, pathlib
        from runward.train import Result

        pathlib.Path("result").write_bytes(pickle.dumps(Result.from_path("runs/run")))
    """)
    return pickle.loads((lab.path / "result").read_bytes())


def test_from_path_gives_another_process_what_fit_gave(lab):
    def loop(config):
        for step in range(3):
            train.report({"step": step}, saved(step=step), validation=True)
        train.report({"step": "last"})
        return {"answer": 42}

    result = fit(
        loop, 2, config={"lr": 0.1}, validate=lambda c: {"x": 1 / int(contents(c)["step"])}
    )
    assert read_elsewhere(lab) == result == runs.get("run").result()
    assert (result.metrics, result.config) == ({"step": "last"}, {"lr": 0.1})
    assert result.return_value == {"answer": 42}
    assert list(result.validation_failures) == ["checkpoint_000000"]


def test_from_path_gives_the_error_too(lab):
    def loop():
        train.report({"loss": math.inf}, saved(model=1))
        raise ValueError("diverged")

    with pytest.raises(train.TrainingFailedError) as caught:
        fit(loop)
    result = read_elsewhere(lab)
    assert result.error == caught.value
    assert (result.status, result.metrics) == ("ERRORED", {"loss": math.inf})
    assert contents(result.checkpoint) == {"model": "1"}


def test_a_run_that_reports_nothing_has_an_empty_result():
    result = fit(lambda: None)
    assert (result.metrics, result.checkpoint, result.return_value) == (None, None, None)
    assert result.best_checkpoints == []
    assert result.metrics_dataframe.empty


def test_a_result_read_early_says_so():
    run = start(lambda: pass_gate("end"))
    early = train.Result.from_path(run.path)
    assert early.status in ("INITIALIZING", "SCHEDULING", "RUNNING")
    with pytest.raises(TimeoutError):
        run.wait(timeout_s=0.05)
    open_gate("end")
    assert run.wait() == "FINISHED"


def test_runs_are_found_by_name_path_and_status(lab):
    unnamed = [fit(lambda: None, name=None).path for _ in range(2)]
    with pytest.raises(train.TrainingFailedError):
        fit(lambda: 1 / 0, name="broken")
    assert [run.path for run in runs.find(status="FINISHED")] == unnamed
    assert runs.get("broken").path == runs.get(lab.storage / "broken").path
    with pytest.raises(ValueError, match="did you mean 'broken'"):
        runs.get("borken")
    with pytest.raises(ValueError, match="there is no run"):
        train.Result.from_path("nowhere")
