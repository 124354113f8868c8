"""Starting a framework takes seconds, so each run here meets several troubles in turn."""

import os
import re
import signal
from functools import partial
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward.train._frameworks import check_start
from runward.train.torch import TorchTrainer
from tests.frameworks.kit import record_steps, recorded, warn_then_wait
from tests.train.kit import fit, saved, trainer


def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except (ValueError, ImportError) as error:
        return str(error)
    return ""


def test_lightning_saves_at_a_warning_and_tells_a_bug_once(capsys, monkeypatch):
    def loop():
        import pytorch_lightning as pl
        import torch

        from runward.train import lightning as ours

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, batch_idx):
                if self.global_step == 16:
                    raise KeyError("label")
                return self.layer(batch).sum()

            def on_train_epoch_end(self):
                self.log("late", float(self.current_epoch), sync_dist=True)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        def make(strategy, **settings):
            plugins = [ours.LightningEnvironment()]
            return pl.Trainer(strategy=strategy, plugins=plugins, logger=False, **settings)

        advice = "give it strategy=DDPStrategy()"
        assert advice in refusal(ours.prepare_trainer, make("auto"))
        assert advice in refusal(ours.prepare_trainer, make("ddp"))
        assert advice in refusal(ours.prepare_trainer, pl.Trainer(strategy=ours.DDPStrategy()))
        assert "takes a pytorch_lightning.Trainer" in refusal(ours.prepare_trainer, Model())
        assert "checkpoint_frequency" in refusal(ours.TrainReportCallback, checkpoint_frequency=0)
        assert "called DDPStrategy" in refusal(exec, f"from {ours.__name__} import RayDDPStrategy")
        assert "Lightning's own" in refusal(getattr, ours, "RayDeepSpeedStrategy")
        assert ours.prepare_trainer(make("ddp", devices=2)).world_size == 2
        assert ours.prepare_trainer(make(ours.FSDPStrategy())).world_size == 2

        mode = train.CheckpointUploadMode.ASYNC
        callbacks = [ours.TrainReportCallback(mode, checkpoint_frequency=2)]
        callbacks += [pl.callbacks.TQDMProgressBar()]
        fitter = ours.prepare_trainer(make(ours.DDPStrategy(), max_epochs=9, callbacks=callbacks))
        loader = torch.utils.data.DataLoader(torch.ones(8, 1))
        if checkpoint := train.get_checkpoint():
            fitter.fit(Model(), loader, ckpt_path=f"{checkpoint.path}/checkpoint.ckpt")
        record_steps("warned", partial(warn_then_wait, 2))
        fitter.fit(Model(), loader)

    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(train.TrainingFailedError, match="raised KeyError") as caught:
        fit(loop, 2, cls=TorchTrainer)
    export, output = runs.get("run").export(), "".join(capsys.readouterr())
    assert [attempt["failure"]["name"] for attempt in export["attempts"]] == [
        "PREEMPTED",
        "EXCEPTION",
    ]
    assert [kept["metrics"] for kept in export["checkpoints"]][:2] == [
        {"epoch": 0, "step": 2},
        {"epoch": 1, "step": 8, "late": 1},
    ]
    frames = caught.value.worker_failures[0].frames
    assert [frame.function for frame in frames] == ["loop", "training_step"]
    assert output.count("Traceback") == 1
    assert re.search(r"\[\d+ frames in pytorch_lightning left out\]", output)
    assert "Epoch 0" not in output


def test_lightning_resumes_exactly_with_max_steps_and_a_loader_that_has_workers_in_a_trial():
    def trial(config):
        import lightning as L
        import torch

        from runward.train import lightning as ours

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(1, 1), []

            def training_step(self, batch, batch_idx):
                lr = self.optimizers().param_groups[0]["lr"]
                self.seen.append([self.current_epoch, batch.item(), lr, torch.rand(1).item()])
                return self.layer(batch).sum()

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def run(path):
            model, data = Model(), torch.arange(4.0)[:, None]
            L.Trainer(
                max_steps=10,
                strategy=ours.DDPStrategy(),
                plugins=[ours.LightningEnvironment()],
                callbacks=[ours.TrainReportCallback()],
                logger=False,
            ).fit(model, torch.utils.data.DataLoader(data, 1, True, num_workers=1), ckpt_path=path)
            return model.seen

        whole = run(None)
        first = train.get_all_reported_checkpoints()[0].checkpoint
        return {"whole": whole, "resumed": run(f"{first.path}/checkpoint.ckpt")}

    (result,) = tune.Tuner(trial).fit()
    assert result.error is None
    assert result.metrics["resumed"] == result.metrics["whole"][4:]
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [4, 8, 10, 8, 10]


def test_transformers_saves_at_a_warning_and_keeps_its_best_in_a_trial(lab):
    def loop(config):
        import torch
        import transformers

        from runward.train.huggingface import transformers as ours

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        def make(**settings):
            transformers.set_seed(0)
            data = [{"x": torch.ones(1) * n, "labels": torch.ones(1)} for n in range(32)]
            arguments = transformers.TrainingArguments("output", max_steps=12, **settings)
            return transformers.Trainer(Model(1, 1), arguments, None, data, data)

        assert "called TrainReportCallback" in refusal(getattr, ours, "RayTrainReportCallback")
        assert "not int" in refusal(ours.TrainReportCallback, validation=1)
        handler = signal.getsignal(signal.SIGTERM)
        assert "Leave it out" in refusal(ours.prepare_trainer, make(enable_jit_checkpoint=True))
        signal.signal(signal.SIGTERM, handler)
        on_cpu = os.environ.pop("ACCELERATE_USE_CPU")
        assert "would train alone" in refusal(ours.prepare_trainer, make())
        os.environ["ACCELERATE_USE_CPU"] = on_cpu

        if not train.get_checkpoint():
            with record_steps("undisturbed"):
                make(save_strategy="no", disable_tqdm=True).train()
        every_four = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
        fitter = ours.prepare_trainer(make(load_best_model_at_end=True, **every_four))
        fitter.add_callback(ours.TrainReportCallback())
        if checkpoint := train.get_checkpoint():
            record_steps("resumed")
            fitter.train(f"{checkpoint.path}/checkpoint")
        else:
            record_steps("warned", partial(warn_then_wait, 3))
            fitter.train()

    Path("output/trial_00000/checkpoint-1").mkdir(parents=True)
    (result,) = tune.Tuner(trainer(loop, 2, cls=TorchTrainer)).fit()
    assert result.error is None
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [3, 4, 8, 12]
    assert "eval_loss" in result.metrics
    assert recorded("resumed") == recorded("undisturbed")[3:]
    assert sorted(map(str, Path("output").glob("*/*"))) == [
        "output/trial_00000/checkpoint-1",
        "output/trial_00000/checkpoint-12",
    ]
    folder = Path(result.checkpoint.path, "checkpoint")
    assert (folder.is_symlink(), (folder / "rng_state_1.pth").is_file()) == (False, True)
    assert "it/s" not in lab.cli("logs", result.path).output


@pytest.mark.parametrize(
    ("module", "advice"),
    [("lightning", "pip install lightning"), ("huggingface.transformers", "transformers[torch]")],
)
def test_without_the_framework_the_import_says_what_to_install(lab, module, advice):
    source = f"""
        import sys

        sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "transformers"]))
        import runward.train.{module}
        """
    assert advice in lab.python(source, expect=1).output.splitlines()[-1]


@pytest.mark.parametrize(("folder", "carriers"), [("shared", [0]), ("node-{}", [0, 2])])
def test_every_file_has_one_carrier_whether_or_not_nodes_share_a_folder(folder, carriers):
    def loop():
        from msgspec.structs import replace

        from runward._worker.session import current
        from runward.train._frameworks import is_carrier
        from runward.train.collective import all_gather

        session = current("the test")
        node, local = divmod(session.rank, 2)
        session.launch = replace(session.launch, node_rank=node, local_rank=local, local_size=2)
        own = Path(folder.format(node))
        own.mkdir(exist_ok=True)
        return all_gather([is_carrier(own), os.listdir(own)])

    answers, left = zip(*fit(loop, 4).return_value, strict=True)
    assert [rank for rank, carries in enumerate(answers) if carries] == carriers
    assert not any(left)


def test_an_elastic_group_is_refused_since_a_resize_would_change_the_steps():
    with pytest.raises(train.TrainingFailedError, match="Give the run a fixed size"):
        fit(lambda: check_start(0, False, "prepare_trainer()"), (1, 2))


def test_a_restart_that_ignores_the_checkpoint_is_pointed_out(capsys):
    def loop():
        from runward.train._frameworks import check_start

        assert "validation_config" in refusal(check_start, 0, True, "")
        check_start(0, False, "the way")
        check_start(0, False, "the way")
        train.report({}, saved(weights=1))

    fit(loop, 2)
    assert "step 0" not in "".join(capsys.readouterr())
    fit(loop, 2)
    told = "starts from step 0, though the run has checkpoint_000000"
    assert "".join(capsys.readouterr()).count(told) == 1


def test_lightning_reports_the_epoch_at_which_it_stops_early_in_the_package_of_the_script(lab):
    program = lab.python("""
        import pytorch_lightning as pl
        import torch
        from runward.train.lightning import TrainReportCallback
        from runward.train.torch import TorchTrainer

        def loop():
            callbacks = [TrainReportCallback(checkpoint_frequency=5)]

            class Stuck(pl.LightningModule):
                def training_step(self, batch):
                    self.log("loss", 1.0)

                def configure_optimizers(self):
                    return None

            callbacks.append(pl.callbacks.EarlyStopping("loss", patience=1))
            trainer = pl.Trainer(max_epochs=9, callbacks=callbacks, logger=False)
            trainer.fit(Stuck(), torch.utils.data.DataLoader(torch.ones(2, 1)))

        print("reported epoch", TorchTrainer(loop).fit().metrics["epoch"])
        """)
    assert "reported epoch 1" in program.output
