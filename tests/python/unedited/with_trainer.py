"""Fine-tunes the model in the first argument with Hugging Face's Trainer, and saves each loss."""

import json
import sys
from pathlib import Path

import reviews
from transformers import Trainer, TrainingArguments

model, examples = reviews.load(sys.argv[1])
arguments = TrainingArguments(
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=1,
    learning_rate=2e-4,
    logging_steps=1,
    save_strategy="no",
)
trainer = Trainer(model, arguments, train_dataset=examples)
trainer.train()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path("losses.json").write_text(json.dumps(losses))
