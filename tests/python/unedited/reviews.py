"""A pretrained classifier, and made-up reviews for it to learn from."""

import itertools
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForSequenceClassification, AutoTokenizer

THINGS = ["film", "book", "meal", "hotel", "concert", "lecture", "journey", "game"]
VERDICTS = [["awful", "dull", "a waste", "poor"], ["superb", "fun", "a delight", "great"]]
OPENINGS = ["The", "I thought the"]
BATCH = 8


def load(path):
    """Returns the model in `path` and 128 examples."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=2)
    tokenizer = AutoTokenizer.from_pretrained(path)
    examples = []
    for opening, thing, label in itertools.product(OPENINGS, THINGS, range(2)):
        for verdict in VERDICTS[label]:
            text = f"{opening} {thing} was {verdict}."
            tokens = tokenizer(text, padding="max_length", max_length=12)
            examples.append({k: torch.tensor(v) for k, v in {**tokens, "labels": label}.items()})
    return model, examples


def train(step, examples):
    """Calls `step` with each of this rank's batches, and saves the losses that rank 0's returns."""
    batches = DataLoader(examples, BATCH, sampler=DistributedSampler(examples))
    losses = [step(batch).item() for batch in batches]
    if dist.get_rank() == 0:
        Path("losses.json").write_text(json.dumps(losses))
