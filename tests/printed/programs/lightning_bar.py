"""Lightning as people write it. The first argument chooses its bar: "rich" or "tqdm"."""

import json
import sys

import lightning
import torch
from lightning.pytorch import callbacks

seen = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = (self.layer(batch) - 1).square().mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.layer(batch) - 1).square().mean(), prog_bar=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            seen.append(self.trainer.callback_metrics["val_loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8)
bar = callbacks.RichProgressBar() if sys.argv[1] == "rich" else callbacks.TQDMProgressBar()
best = callbacks.ModelCheckpoint(sys.argv[2], "{epoch}-{val_loss:.2f}", "val_loss", verbose=True)
stop = callbacks.EarlyStopping("val_loss", verbose=True)
trainer = lightning.Trainer(max_epochs=4, logger=False, callbacks=[bar, best, stop])
trainer.fit(Model(), loader, loader)
with open(f"{sys.argv[2]}/truth.json", "w") as file:
    json.dump(seen, file)
