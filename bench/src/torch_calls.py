"""Times swml and Gloo in turns, with a rank in each network namespace, and prints the seconds."""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from swml.torch import all_reduce_bf16, all_reduce_mxfp8

# The split has this many calls to settle.
SETTLING_CALLS = 10
VOCABULARY, WIDTH, LAYERS, TOKENS = 2048, 256, 3, 32

ALLREDUCES: dict[str, Callable[..., object]] = {
    "allreduce": dist.all_reduce,
    "bf16": all_reduce_bf16,
    "mxfp8": all_reduce_mxfp8,
}
SEGMENTS, TRAINING = ["reduce_scatter", "all_gather", "both"], ["ddp", "fsdp"]

# A step returns the seconds that count.
Step = Callable[[], float]


def allreduce(group: dist.ProcessGroup, size: int, reduce: Callable[..., object]) -> Step:
    values, ranks = torch.empty(size // 4), group.size()

    def step() -> float:
        values.fill_(group.rank() % 2)
        began = time.perf_counter()
        reduce(values, group=group)
        taken = time.perf_counter() - began
        assert values[0] == values[-1] == ranks // 2, "a sum is wrong"
        return taken

    return step


def segments(group: dist.ProcessGroup, size: int, scatters: bool, gathers: bool) -> Step:
    """A reduce-scatter, an all-gather, or both at once."""
    ranks = group.size()
    gradients, weights = torch.ones(size // 4), torch.empty(size // 4)
    summed, own = (
        torch.empty(size // 4 // ranks),
        torch.full([size // 4 // ranks], 1.0 + group.rank()),
    )

    def step() -> float:
        summed.zero_()
        weights.zero_()
        began = time.perf_counter()
        calls = []
        if scatters:
            calls.append(dist.reduce_scatter_tensor(summed, gradients, group=group, async_op=True))
        if gathers:
            calls.append(dist.all_gather_into_tensor(weights, own, group=group, async_op=True))
        for call in calls:
            assert call is not None
            call.wait()
        taken = time.perf_counter() - began
        assert not scatters or summed[0] == summed[-1] == ranks, "a sum is wrong"
        assert not gathers or weights[[0, -1]].tolist() == [1, ranks], "a segment is wrong"
        return taken

    return step


def training(group: dist.ProcessGroup, is_sharded: bool) -> Step:
    """Steps of a Transformer language model with 3.4 M parameters, under DDP or FSDP2."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    encoder = nn.TransformerEncoder(layer, LAYERS)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))
    parallel: nn.Module = model
    if is_sharded:
        for module in *encoder.layers, model:
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    else:
        parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.AdamW(parallel.parameters())

    def step() -> float:
        began = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (4, TOKENS))
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(tokens).transpose(1, 2), tokens).backward()
        optimizer.step()
        return time.perf_counter() - began

    return step


def step_of(name: str, group: dist.ProcessGroup, size: int, is_ours: bool) -> Step:
    if name in TRAINING:
        return training(group, is_sharded=name == "fsdp")
    if name in SEGMENTS:
        return segments(
            group, size, scatters=name != "all_gather", gathers=name != "reduce_scatter"
        )
    return allreduce(group, size, ALLREDUCES[name] if is_ours else dist.all_reduce)


def seconds(step: Step, calls: int, gloo: dist.ProcessGroup) -> float:
    """Returns the slowest rank's time for one step."""
    dist.barrier(gloo)
    taken = torch.tensor(sum(step() for _ in range(calls)) / calls)
    dist.all_reduce(taken, dist.ReduceOp.MAX, gloo)
    return taken.item()


def run_rank(rank: int, options: argparse.Namespace) -> None:
    os.setns(os.open(options.hosts[rank], os.O_RDONLY), os.CLONE_NEWNET)
    if options.cpus:
        os.sched_setaffinity(0, [options.cpus[rank]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=len(options.hosts))
    gloo, swml = dist.new_group(backend="gloo"), dist.new_group(backend="swml")
    assert isinstance(gloo, dist.ProcessGroup) and isinstance(swml, dist.ProcessGroup)
    ours = step_of(options.step, swml, options.bytes, is_ours=True)
    theirs = step_of(options.step, gloo, options.bytes, is_ours=False)

    measure = partial(seconds, calls=options.calls, gloo=gloo)
    seconds(ours, SETTLING_CALLS // 2 if options.step in TRAINING else SETTLING_CALLS, gloo)
    measure(theirs)
    turns = [[measure(ours), measure(theirs)] for _ in range(options.turns)]
    if rank == 0:
        print(json.dumps(turns), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="+", help="the path of each rank's network namespace")
    parser.add_argument("--bytes", type=int, default=4)
    parser.add_argument("--step", choices=[*ALLREDUCES, *SEGMENTS, *TRAINING], default="allreduce")
    parser.add_argument("--cpu", type=int, action="append", dest="cpus", help="one for each rank")
    parser.add_argument("--calls", type=int, default=2, help="calls in each turn")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    # Forking spares each rank the import of PyTorch.
    process = multiprocessing.get_context("fork").Process
    ranks = [process(target=run_rank, args=(rank, options)) for rank in range(len(options.hosts))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    raise SystemExit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
