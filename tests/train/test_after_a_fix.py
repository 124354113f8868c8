"""The advice that a failure prints is followed to the letter, and has to work."""

import re
import threading

import pytest

from runward import runs, train, tune
from tests.train.kit import NAME, fit, is_open, open_gate, saved, statuses

PROGRAM = """
    import tempfile
    from runward import train

    def loop():
        if train.get_checkpoint() is None:
            train.report({}, train.Checkpoint.from_directory(tempfile.mkdtemp(dir=".")))
        train.report({"loss": %s})

    train.DataParallelTrainer(loop, run_config=%s).fit()
"""


def test_an_unnamed_run_says_how_to_continue_with_the_fix(lab):
    output = lab.python(PROGRAM % ("los", None), expect=1).output
    assert "retry_on" not in output
    advice = re.search(r"next +Fix the code, then fit\(\) again with (RunConfig\(.*\))\.", output)
    output = lab.python(PROGRAM % (1, f"train.{advice[1]}")).output
    assert "from checkpoint_000000" in output
    assert [run.status for run in runs.find()] == ["FINISHED"]


def test_resume_says_that_it_runs_the_saved_code_and_quotes_that(lab):
    config = "train.RunConfig(name='r')"
    lab.python(PROGRAM % ("los", config), expect=1)
    lab.write(PROGRAM % ("1 + 1", config))
    output = lab.cli("resume", "r", expect=1).output
    assert "the copy of your program that were saved with the run" in output
    assert '"loss": los' in output
    assert "1 + 1" not in output


def test_a_script_on_this_machine_is_fixed_and_resumed(lab):
    lab.write("print(los)", "train.py")
    output = lab.cli("run", "--name", "r", "train.py", expect=1).output
    assert "Fix the code, then runward resume r." in output
    lab.write("print(1)", "train.py")
    assert "warning" not in lab.cli("resume", "r").output
    assert "Nothing was resumed, as it has finished" in lab.cli("resume", "r").output


def save_twice():
    for _ in range(0 if train.get_checkpoint() else 2):
        train.report({}, saved(), validation=True)


def test_validations_that_failed_are_redone_with_new_code(lab, capsys):
    fit(save_twice, validate=lambda checkpoint: {}["epoc"])
    assert "Fix the validation, then fit() again" in capsys.readouterr().err
    assert "all workers returned, but 2 validations failed" in lab.cli("ls").output

    result = fit(save_twice, validate=lambda checkpoint: {"score": 1})
    assert statuses(runs.get(NAME)) == ["VALIDATED"] * 2
    assert result.validation_failures == {}
    assert runs.get(NAME).export()["detail"] == "all workers returned"


def test_a_trainer_with_no_name_continues_only_what_it_left_unfinished():
    def loop(config):
        if train.get_checkpoint() is None:
            train.report({}, saved())
        assert is_open("fixed")

    config = {"lock": None}
    trainer = train.DataParallelTrainer(loop, train_loop_config=config)
    with pytest.raises(train.TrainingFailedError):
        trainer.fit()
    config["lock"] = threading.Lock()
    with pytest.raises(ValueError, match="can't be pickled"):
        trainer.fit()
    config["lock"] = None
    open_gate("fixed")
    trainer.fit()
    trainer.fit()
    assert [len(run.export()["attempts"]) for run in runs.find()] == [2, 1]


def test_a_sweep_s_name_is_taken_for_a_path_with_a_hint(lab):
    tune.Tuner(lambda config: None, run_config=train.RunConfig(name="sweep")).fit()
    with pytest.raises(ValueError, match=f"did you mean '{lab.storage}/sweep'"):
        tune.Tuner.restore("sweep")
