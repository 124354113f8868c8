"""A checkpoint from any step leads on to the same training, and carries only its own scores."""

from unittest import mock

import pytest

from runward import train
from runward.train.torch import TorchTrainer
from tests.train.kit import die, fit, rank


@pytest.mark.parametrize("size", [1, 2])
def test_lightning_goes_on_exactly_from_every_checkpoint(size):
    def loop():
        import lightning as L
        import torch
        from torch.utils.data import DataLoader, IterableDataset

        from runward.train import lightning as ours
        from runward.train._frameworks import PreemptionWatch

        items = torch.arange(4.0 * size)[:, None]

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(items[torch.randperm(4)])

        def noisy(batch):
            return torch.stack(batch) + torch.rand(1)

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(1, 1), []

            def on_train_epoch_start(self):
                torch.rand(1)

            def training_step(self, batch, batch_idx):
                lr = self.optimizers().param_groups[0]["lr"]
                self.seen.append([self.global_step, batch.item(), lr, torch.rand(1).item()])
                return self.layer(batch).sum()

            def validation_step(self, batch, batch_idx):
                self.log("score", float(self.global_step), sync_dist=True)

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                schedule = {"scheduler": plateau, "monitor": "score"}
                return {"optimizer": optimizer, "lr_scheduler": schedule}

        def run(loader, path=None, warned_at=(2, 7)):
            model = Model()
            trainer = L.Trainer(
                max_epochs=3,
                strategy=ours.DDPStrategy(),
                plugins=[ours.LightningEnvironment()],
                callbacks=[ours.TrainReportCallback()],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            )
            warned = lambda _: trainer.global_step in warned_at  # noqa: E731
            with mock.patch.object(PreemptionWatch, "is_newly_warned", warned):
                ours.prepare_trainer(trainer).fit(model, loader, DataLoader(items), ckpt_path=path)
            return model.seen

        loaders = [
            lambda: DataLoader(items, shuffle=True),
            lambda: DataLoader(
                items, shuffle=True, num_workers=1, persistent_workers=True, collate_fn=noisy
            ),
            lambda: DataLoader(items, shuffle=True, generator=torch.Generator().manual_seed(1)),
            lambda: DataLoader(Stream()),
        ]
        for number, make in enumerate(loaders[: 4 if size == 1 else 2]):
            whole = run(make())
            saved = train.get_all_reported_checkpoints()[-5:]
            scores = [(kept.metrics["step"], kept.metrics.get("score")) for kept in saved]
            assert scores == [(2, None), (4, 4), (7, None), (8, 8), (12, 12)]
            assert whole[-1][2] < 0.1
            for kept in saved[:-1]:
                step = kept.metrics["step"]
                resumed = run(make(), f"{kept.checkpoint.path}/checkpoint.ckpt", [step + 1])
                assert resumed == whole[step:], (number, step, resumed, whole)
                if step == 2:  # A second restart, within the same epoch.
                    again = train.get_all_reported_checkpoints()[-4].checkpoint
                    assert run(make(), f"{again.path}/checkpoint.ckpt") == whole[3:], number

    fit(loop, size, cls=TorchTrainer)


def test_an_evaluation_of_earlier_weights_is_reported_without_the_checkpoint():
    def loop():
        import lightning as L
        import torch
        import transformers

        from runward.train import lightning
        from runward.train.huggingface.transformers import TrainReportCallback

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8
        arguments = transformers.TrainingArguments(
            "output", max_steps=6, eval_strategy="steps", eval_steps=3, save_steps=2
        )
        callbacks = [TrainReportCallback()]
        transformers.Trainer(Model(1, 1), arguments, None, data, data, callbacks=callbacks).train()

        class Module(L.LightningModule):
            def training_step(self, batch):
                self.log("loss", 1.0)

            def validation_step(self, batch):
                self.log("eval_loss", 1.0)

            def configure_optimizers(self):
                return None

        callbacks = [lightning.TrainReportCallback(checkpoint_frequency=3)]
        loader = torch.utils.data.DataLoader(torch.ones(2, 1))
        trainer = L.Trainer(max_epochs=3, check_val_every_n_epoch=2, callbacks=callbacks)
        trainer.fit(Module(), loader, loader)

    result = fit(loop, cls=TorchTrainer)
    kept = [(metrics["step"], "eval_loss" in metrics) for _, metrics in result.best_checkpoints]
    assert kept == [(2, False), (4, False), (6, True), (6, False)]
    assert result.metrics_dataframe.dropna(subset="eval_loss").step.tolist() == [3, 6, 4]


def test_lightning_resumes_each_model_from_its_own_checkpoint_and_exactly_on_three_ranks():
    def loop():
        import lightning as L
        import torch

        from runward.train import lightning as ours
        from tests.state import kit

        class Model(L.LightningModule):
            def __init__(self, dies):
                super().__init__()
                self.net, self.dies, self.steps = kit.network(), dies, 0

            def training_step(self, batch):
                if self.dies and self.global_step == 6 and rank() == 1 and kit.is_first():
                    die()
                self.steps += 1
                return kit.loss_of(self.net, batch)

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.01)

        def run(dies):
            L.seed_everything(0, verbose=False)
            model = Model(dies)
            trainer = L.Trainer(
                max_epochs=3,
                strategy=ours.DDPStrategy(),
                plugins=[ours.LightningEnvironment()],
                callbacks=[ours.TrainReportCallback()],
                logger=False,
                enable_checkpointing=False,
            )
            ours.prepare_trainer(trainer).fit(model, torch.utils.data.DataLoader(kit.Noisy(), 4))
            return model.steps, kit.digest(model.state_dict())

        return run(dies=True), run(dies=False)

    (resumed_steps, resumed), (whole_steps, whole) = fit(loop, 3, cls=TorchTrainer).return_value
    assert (resumed_steps, whole_steps) == (10, 15)
    assert resumed == whole
