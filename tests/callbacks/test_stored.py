import os
import signal

import pytest

from runward import runs, train, tune
from runward._store.journal.segments import read_journal
from support import eventually
from tests.callbacks.kit import Diarist, Unpicklable, diary
from tests.train.kit import die, fit, is_open, open_gate, pass_gate, saved, start


def kill_controller(lab):
    os.kill(read_journal(lab.storage / "run" / "journal").holder.pid, signal.SIGKILL)
    eventually(lambda: not lab.processes())


def test_a_detached_run_calls_back_and_a_resume_repeats_only_what_followed_a_checkpoint(lab):
    def work():
        if train.get_checkpoint() is None:
            train.report({}, saved(step=1))
        train.report({})
        pass_gate("resumed")

    run = start(work, callbacks=[Diarist()])
    eventually(lambda: "report 1.2" in diary(run))
    kill_controller(lab)
    before = diary(run)
    assert before == ["INITIALIZING", "SCHEDULING", "RUNNING", "report 1.1", "report 1.2"]
    open_gate("resumed")
    run.resume()
    assert diary(run)[len(before) :] == [
        *["INITIALIZING", "report 1.2"],
        *["SCHEDULING", "RUNNING", "report 2.2", "FINISHED"],
    ]


class Lagging(Diarist):
    def after_report(self, run_context, metrics, checkpoint):
        if run_context.report == 2:
            open_gate("lagging")
            pass_gate("resumed")
        super().after_report(run_context, metrics, checkpoint)


def test_a_resume_tells_a_callback_what_it_had_not_reached(lab):
    def work():
        if (attempt := len(runs.get("run").export()["attempts"])) == 1:
            train.report({})
            train.report({})
            train.report({}, saved(step=3), validation=True)
            train.get_all_reported_checkpoints()
            die()
        if attempt == 2:
            train.report({})
            train.report({}, saved(step=5))
            open_gate("saved")
            pass_gate("never")

    run = start(work, validate=lambda _: {}, callbacks=[Lagging()])
    eventually(lambda: is_open("lagging") and is_open("saved"))
    kill_controller(lab)
    before = diary(run)
    assert before[-1] == "report 1.1"
    open_gate("resumed")
    run.resume()
    told = diary(run)[len(before) :]
    assert [word for word in told if word.islower() and word != "report 1.1"] == [
        *["report 1.2", "report 1.3", "validation 1.3", "exception 1"],
        *["report 2.4", "report 2.5"],
    ]
    statuses = ["RESTARTING", "SCHEDULING", "RUNNING", "INITIALIZING", "SCHEDULING", "RUNNING"]
    assert list(filter(str.isupper, told)) == [*statuses, "FINISHED"]


def test_a_pause_is_told_and_so_is_an_abort_of_a_run_with_no_controller(lab):
    run = start(lambda: (pass_gate("paused"), die()), callbacks=[Diarist()])
    eventually(lambda: "RUNNING" in diary(run))
    run.pause()
    open_gate("paused")
    eventually(lambda: "PAUSED" in diary(run))
    kill_controller(lab)
    run.abort()
    eventually(lambda: diary(run)[-3:] == ["PAUSED", "INITIALIZING", "ABORTED"])


class Unloadable(train.UserCallback):
    def __reduce__(self):
        return __import__, ("no_such_module",)


def test_a_resume_goes_on_without_callbacks_that_cant_be_stored_or_loaded(capsys):
    def work():
        train.report({})
        assert is_open("mended")

    live = Unpicklable()
    with pytest.raises(train.TrainingFailedError):
        fit(work, callbacks=[live, Unloadable(), Diarist()])
    assert live.story[-1] == "ERRORED"
    assert "the callback" not in capsys.readouterr().err
    open_gate("mended")
    run = runs.get("run")
    run.resume()
    told = capsys.readouterr().err
    assert "the callback Unpicklable is left out" in told
    assert "the callback Unloadable raised" in told
    assert list(filter(str.islower, diary(run))) == ["report 1.1", "exception 1", "report 2.1"]
    assert diary(run)[-1] == "FINISHED"


def test_start_refuses_a_callback_that_cant_be_pickled(lab):
    with pytest.raises(ValueError, match=r"callback Unpicklable .* can't be pickled .*lock"):
        start(lambda: None, callbacks=[Unpicklable()])
    assert runs.find() == []


def test_a_restored_sweep_has_its_callbacks_and_tells_nothing_of_finished_trials():
    def work(config):
        assert config["x"] or is_open("mended")

    settings = tune.RunConfig(name="sweep", callbacks=[Diarist()])
    grid = tune.Tuner(work, param_space={"x": tune.grid_search([1, 0])}, run_config=settings).fit()
    before = [diary(result) for result in grid]
    open_gate("mended")
    tune.Tuner.restore(grid.experiment_path, resume_errored=True).fit()
    again = ["INITIALIZING", "SCHEDULING", "RUNNING", "FINISHED"]
    assert [diary(result) for result in grid] == [before[0], before[1] + again]
