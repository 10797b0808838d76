"""Trains a convolutional network on handwritten digits with DDP, over Gloo and then over swml.

    pip install torch scikit-learn tqdm
    torchrun --nproc-per-node 2 train_digits.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository. scikit-learn ships 1,797 of its 8x8 images.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import swml.torch

TEST_IMAGES = 297


def load_data() -> tuple[TensorDataset, tuple[torch.Tensor, torch.Tensor]]:
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    training = TensorDataset(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    return training, (images[:TEST_IMAGES], labels[:TEST_IMAGES])


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def train(
    name: str, group: dist.ProcessGroup, training: TensorDataset, args: argparse.Namespace
) -> tuple[nn.Module, float]:
    """Returns the trained model, and the median time of a step."""
    model = DistributedDataParallel(new_model(), process_group=group)
    if args.bf16 and name == "swml":
        model.register_comm_hook(group, swml.torch.bf16_hook)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    sampler: DistributedSampler[object] = DistributedSampler(training)
    loader = DataLoader(training, args.batch_size, sampler=sampler)
    seconds = []
    with tqdm(desc=name, total=args.epochs * len(loader), disable=dist.get_rank() != 0) as bar:
        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                began = time.perf_counter()
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                seconds.append(time.perf_counter() - began)
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    return model.module, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32, help="images a step on each rank")
    parser.add_argument("--bf16", action="store_true", help="send swml's gradients as bfloat16")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")

    dist.init_process_group("swml")
    training, (images, labels) = load_data()
    lines = ["back end  step time  test accuracy"]
    for name, group in ("gloo", dist.new_group(backend="gloo")), ("swml", dist.group.WORLD):
        assert isinstance(group, dist.ProcessGroup)
        model, seconds = train(name, group, training, args)
        accuracy = model(images).argmax(1).eq(labels).float().mean()
        lines.append(f"{name:8} {1000 * seconds:7.1f} ms {accuracy:14.1%}")

    counters = swml.torch.statistics()
    lines.append(f"\n{counters.swml_bytes / 1e6:.0f} MB from each rank went through:")
    for share in counters.shares:
        kind = "an embedded share" if share.is_embedded else "a daemon"
        lines.append(f"{share.fraction:6.0%}  {kind} at {share.address}")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
