"""An elastic group on one machine: any size gives the same result, and a resize costs nothing."""

import textwrap
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._model.errors import UsageError
from runward.train.collective import all_gather
from runward.train.torch import TorchTrainer
from support import eventually
from tests.state.runs import elastic, export, fit, logged, trainer
from tests.train import kit


def trains_at(size):
    def reached():
        found = export()
        assert not found["exit_code"], found
        return (found["metrics"] or {}).get("size") == size

    eventually(reached, f"a step of {size} workers")


def test_through_4_2_3_1_and_4_workers_the_weights_are_those_of_a_fixed_run():
    run = trainer(elastic, (1, 4), settings={"max_failures": 0}, step_s=0.03).start()
    trains_at(4)
    for size in (2, 3, 1, 4):
        run.resize(size)
        trains_at(size)
    kit.open_gate("end")
    result, attempts = run.result(), export()["attempts"]
    steps = result.return_value["steps"]
    assert [attempt["size"] for attempt in attempts] == [4, 2, 3, 1, 4]
    assert attempts[0]["resized"] == "from 4 workers to 2, on request"
    assert not any(attempt["failure"] for attempt in attempts)
    assert logged("begun") == list(result.metrics_dataframe.step) == list(range(steps))
    assert export()["ledger"]["seconds"]["steps_made_again"] == 0

    Path("end.gate").unlink()
    fixed = fit(elastic, 2, "fixed", max_steps=steps).return_value["weights"]
    assert result.return_value["weights"] == pytest.approx(fixed, abs=1e-5, rel=0)


def test_batches_are_refused_with_the_name_of_what_works():
    with pytest.raises(train.TrainingFailedError, match=r"steps\(loader, micro_batches"):
        fit(workers=(1, 2))


def depends_on_the_size(config):
    import torch

    from runward.train.torch import State, prepare_model

    context, how = train.get_context(), config["how"]
    rank, size = context.get_world_rank(), context.get_world_size()
    data = torch.ones(48, 1)
    if how == "Subsets":
        data = torch.utils.data.Subset(data, range(rank, 48, size))
    elif how == "the data":
        data = data[rank::size]
    loader = torch.utils.data.DataLoader(data, 4 // size if how == "the batch size" else 4)
    model = prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = State(model=model, optimizer=optimizer)
    for step in state.steps(loader, micro_batches=size if how == "micro" else 2, epochs=10**6):
        for inputs in step:
            model(inputs).square().mean().backward()
        optimizer.step()
        if (rank, state.step) == (0, 1):
            runs.get("run").resize(1)


@pytest.mark.parametrize("how", ["Subsets", "the data", "the batch size", "micro"])
def test_steps_that_would_change_with_the_size_are_refused(how):
    config = train.RunConfig("run")
    with pytest.raises(train.TrainingFailedError, match=f"{how}(, and steps|(_batches)? was)"):
        TorchTrainer(
            depends_on_the_size,
            train_loop_config={"how": how},
            scaling_config=train.ScalingConfig((1, 2)),
            run_config=config,
        ).fit()


def saves_each_step():
    checkpoint, size = train.get_checkpoint(), train.get_context().get_world_size()
    step = int(kit.contents(checkpoint)["step"]) if checkpoint else 0
    while not any(all_gather(kit.is_open("end"))):
        step += 1
        train.report({"step": step, "size": size}, kit.saved(step=step))


def test_a_loop_without_state_is_resized_at_its_next_checkpoint_and_callbacks_see_every_size():
    sizes = []

    class Sizes(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            sizes.append(len(metrics))
            assert {each["size"] for each in metrics} == {len(metrics)}
            if len(metrics) == 1 and sizes.count(1) == 1:
                runs.get("run").resize(2)
            elif len(sizes) == 1:
                runs.get("run").resize(1)
            elif len(metrics) == 2:
                kit.open_gate("end")

    result = kit.trainer(saves_each_step, (1, 3), callbacks=[Sizes()]).fit()
    assert list(dict.fromkeys(sizes)) == [3, 1, 2]
    assert list(result.metrics_dataframe.step) == list(range(1, result.metrics["step"] + 1))


def test_code_that_never_reads_a_checkpoint_is_not_started_again_for_a_resize():
    def loop():
        train.report({"size": 2}, kit.saved(step=1))
        kit.pass_gate("go")
        train.report({"size": 2}, kit.saved(step=2))

    run = kit.trainer(loop, (1, 2)).start()
    trains_at(2)
    run.resize(1)
    assert export()["detail"] == "attempt 1, 2 workers, 1 asked for"
    kit.open_gate("go")
    assert (run.wait(), len(export()["attempts"])) == ("FINISHED", 1)


def test_a_script_that_resumes_by_itself_is_resized_as_under_torchrun(lab):
    script = """
        import os, time
        open(f"size-{os.environ['WORLD_SIZE']}", "w")
        while os.environ["WORLD_SIZE"] != "1":
            time.sleep(0.05)
        """
    lab.write(textwrap.dedent(script))
    program = lab.start_cli(
        "run", "--name", "run", "--nproc-per-node", "1:3", "--max-restarts", 1, "main.py"
    )
    eventually((lab.path / "size-3").exists)
    assert "can have 1 to 3 workers, not 4" in lab.cli("resize", "run", 4, expect=2).output
    lab.cli("resize", "run", 1)
    assert "resizing from 3 workers to 1, on request" in program.wait(0).output
    assert "workers  3, 1" in lab.cli("status", "run").output
    assert "as it is FINISHED" in lab.cli("resize", "run", 2, expect=1).output


@pytest.mark.parametrize(
    ("workers", "said"),
    [((4, 2), "backwards"), ((0, 2), "at least 1|1 or more"), ((1, 2, 3), "fewest, most")],
)
def test_a_range_that_makes_no_sense_is_refused(workers, said):
    with pytest.raises(UsageError, match=said):
        train.ScalingConfig(workers)


def test_a_range_that_can_never_be_met_is_refused_and_one_that_can_is_cut_to_the_gpus(monkeypatch):
    def fit_on_gpus(workers):
        scaling = train.ScalingConfig(workers, use_gpu=True)
        config = train.RunConfig("run")
        return train.DataParallelTrainer(lambda: 0, scaling_config=scaling, run_config=config).fit()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(UsageError, match="needs 3 GPUs"):
        fit_on_gpus((3, 8))
    fit_on_gpus((1, 8))
    assert [worker["gpus"] for worker in export()["attempts"][0]["workers"]] == [["0"], ["1"]]


def test_only_an_elastic_training_run_can_be_resized():
    kit.trainer(lambda: 0, 2).fit()
    with pytest.raises(UsageError, match="not elastic"):
        runs.get("run").resize(1)
    with pytest.raises(UsageError, match="a trial has one number of workers"):
        tune.Tuner(kit.trainer(lambda: 0, (1, 2))).fit()
