"""A pretrained classifier, and made-up reviews for it to learn from."""

import itertools

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

THINGS = ["film", "book", "meal", "hotel", "concert", "lecture", "journey", "game"]
VERDICTS = [["awful", "dull", "a waste", "poor"], ["superb", "fun", "a delight", "great"]]
OPENINGS = ["The", "I thought the"]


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
