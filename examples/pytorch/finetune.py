"""Fine-tunes a small pretrained language model with DDP, and saves its held-out losses.

It knows nothing of swml, so `swml run --wire` chooses how its gradients travel:

    pip install torch transformers
    swml run --wire mxfp8 -- torchrun --nproc-per-node 4 finetune.py TEXT mxfp8.csv

The default model is EleutherAI's Pythia-14M, which has the Apache 2.0 licence.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

# One file in so many is held out.
HELD_OUT = 20
HELD_OUT_BATCHES = 64
SEQUENCE_TOKENS = 128
PEAK_RATE = 1e-4


def load_text(directory: Path, model: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns sequences of tokens to train on, and sequences from other files to hold out."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def sequences(paths: list[Path]) -> torch.Tensor:
        texts = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
        tokens = [it for text in texts for it in tokenizer(text, verbose=False)["input_ids"]]
        if len(tokens) < SEQUENCE_TOKENS * dist.get_world_size():
            raise SystemExit(f"{directory} has too little text: it needs two long *.txt files")
        return torch.tensor(tokens).unfold(0, SEQUENCE_TOKENS, SEQUENCE_TOKENS)

    paths = sorted(directory.rglob("*.txt"))
    training = sequences([path for index, path in enumerate(paths) if index % HELD_OUT])
    return training, shuffled(sequences(paths[::HELD_OUT]), seed=0)


def shuffled(sequences: torch.Tensor, seed: int) -> torch.Tensor:
    return sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))]


def own_part(sequences: torch.Tensor) -> torch.Tensor:
    """Every rank gets equally many."""
    size = dist.get_world_size()
    return sequences[: len(sequences) // size * size][dist.get_rank() :: size]


@torch.no_grad()
def mean_loss(model: nn.Module, sequences: torch.Tensor) -> float:
    """Returns the nats for each token, over the sequences of all ranks."""
    model.eval()
    total = sum(len(batch) * model(batch, labels=batch).loss for batch in sequences.split(16))
    model.train()
    mean = torch.tensor(float(total) / len(sequences) / dist.get_world_size())
    dist.all_reduce(mean)
    return mean.item()


def train(args: argparse.Namespace, device: torch.device) -> None:
    training, held_out = load_text(args.text, args.model)
    training = own_part(shuffled(training, args.seed)).to(device)
    held_out = own_part(held_out[: HELD_OUT_BATCHES * args.batch_size]).to(device)
    batches = training.split(args.batch_size)

    torch.manual_seed(args.seed)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    if args.freeze_embeddings:
        for table in model.get_input_embeddings(), model.get_output_embeddings():
            table.requires_grad_(False)
    replica = DistributedDataParallel(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_RATE)
    # The rate rises during the first twentieth of the run, and then falls to zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1), args.steps - step) / args.steps
    )

    def report(step: int) -> None:
        loss = mean_loss(model, held_out)
        if dist.get_rank() == 0:
            print(f"step {step}: held-out loss {loss:.4f}", flush=True)
            with args.losses.open("a" if step else "w") as losses:
                losses.write(f"{step},{loss:.6f}\n")

    report(0)
    for step in range(1, args.steps + 1):
        batch = batches[(step - 1) % len(batches)]
        optimizer.zero_grad()
        replica(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == args.steps:
            report(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a directory with *.txt files")
    parser.add_argument("losses", type=Path, help="the CSV file to write")
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a name or a directory")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4, help="sequences a step on each rank")
    parser.add_argument("--freeze-embeddings", action="store_true", help="it saves a CPU much time")
    parser.add_argument("--seed", type=int, default=0, help="it decides the order of the text")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    # Unlike NCCL, Gloo lets ranks share a GPU.
    dist.init_process_group("gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
