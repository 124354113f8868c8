import json
import sys

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x).squeeze(1) - labels).square().mean()}


data = [{"x": x, "labels": x.sum()} for x in torch.randn(32, 4)]
settings = transformers.TrainingArguments(
    sys.argv[1],
    num_train_epochs=4,
    learning_rate=0.05,
    eval_strategy="epoch",
    save_strategy="no",
    logging_steps=2,
    report_to=[],
)
trainer = transformers.Trainer(Model(), settings, train_dataset=data, eval_dataset=data)
trainer.train()
with open(f"{sys.argv[1]}/truth.json", "w") as file:
    json.dump([row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row], file)
