"""Fine-tunes a small model from the Hugging Face hub to tell good reviews from bad ones.

Needs "transformers[torch]", and downloads 90 MB. On GPUs, add `use_gpu=True` to the
`ScalingConfig`.
"""

from pathlib import Path

from runward import train
from runward.train.torch import TorchTrainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def reviews(things, bad, good):
    return [
        (f"The {thing} was {word}.", label)
        for thing in things.split()
        for label, words in enumerate((bad, good))
        for word in words.split()
    ]


TRAINING = reviews(
    "film book meal hotel concert flight",
    bad="awful boring terrible poor dreadful disappointing",
    good="great lovely excellent wonderful superb delightful",
)
HELD_OUT = reviews("play service album", bad="horrible bad lousy", good="fantastic good amazing")


def train_loop(config):
    import transformers

    from runward.train.huggingface.transformers import TrainReportCallback, prepare_trainer

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
    model.bert.embeddings.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        output_dir=Path(train.get_context().get_trial_dir(), "output"),
        learning_rate=config["lr"],
        max_steps=config["steps"],
        per_device_train_batch_size=6,
        logging_steps=4,
        save_steps=4,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{**tokenizer(text), "label": label} for text, label in TRAINING],
        processing_class=tokenizer,
        callbacks=[TrainReportCallback(validation=True)],
    )
    prepare_trainer(trainer).train()  # It goes on from the run's checkpoint.


def validate(checkpoint):
    import transformers

    from runward.train.huggingface.transformers import TrainReportCallback

    with checkpoint.as_directory() as folder:
        saved = Path(folder, TrainReportCallback.CHECKPOINT_NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
        texts, labels = zip(*HELD_OUT, strict=True)
        logits = model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits
    return {"accuracy": (logits.argmax(dim=1).numpy() == labels).mean()}


result = TorchTrainer(
    train_loop,
    train_loop_config={"steps": 8, "lr": 2e-4},
    scaling_config=train.ScalingConfig(num_workers=2),
    validation_config=train.ValidationConfig(validate),
    run_config=train.RunConfig(
        checkpoint_config=train.CheckpointConfig(
            num_to_keep=2, checkpoint_score_attribute="accuracy"
        )
    ),
).fit()

best, metrics = result.best_checkpoints[-1]
print(f"Held-out accuracy {metrics['accuracy']:.1%} after step {metrics['step']}: {best.path}")
