"""Fine-tunes the model in the first argument with Lightning, and saves each loss."""

import json
import sys
from pathlib import Path

import lightning
import reviews
import torch
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model.train(), []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        self.losses.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


model, examples = reviews.load(sys.argv[1])
classifier = Classifier(model)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(classifier, DataLoader(examples, batch_size=8, shuffle=True))
if trainer.is_global_zero:
    Path("losses.json").write_text(json.dumps(classifier.losses))
