"""The CUDA path, with PyTorch's real CUDA build on the stand-in of cuda/.

Its name keeps it out of a plain run: `tests/python/run pytorch-newest tests/python/cuda_suite.py`.
"""

import faulthandler

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
from cuda import standin


@pytest.fixture(scope="session", autouse=True)
def preload(tmp_path_factory):
    """The ranks fork from a server, which starts with this environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(standin.build(tmp_path_factory.mktemp("cuda"))))
        yield


def run(function, *args, size=2, **options):
    return ranks.run(start, size, function, *args, **options)


def start(rank, size, function, *args):
    faulthandler.enable()
    faulthandler.dump_traceback_later(ranks.HANG_SECONDS - 10)
    standin.start()
    torch.cuda.set_device(device := rank % 2)
    function(rank, size, *args)
    assert standin.journal("context") == [(device,)]


def init(rank, size, backend="swml", is_bound=False):
    device = torch.device("cuda", torch.cuda.current_device()) if is_bound else None
    store = f"file://{ranks.directory()}/store"
    dist.init_process_group(backend, store, ranks.LONG, size, rank, device_id=device)


def full(length, value, dtype=torch.float32):
    return torch.full((length,), value, dtype=dtype, device="cuda")


def holds(tensor, value):
    """Reads it on the current stream."""
    return bool(tensor.cpu().eq(value).all())


def other_collectives(rank, size):
    dist.broadcast(tensor := full(8, rank + 1), 1)
    assert holds(tensor, 2)
    dist.all_gather_single(tensor := full(size, 0), full(1, rank))
    assert holds(tensor, torch.arange(size))
    dist.all_gather(tensors := [full(1, 0) for _ in range(size)], full(1, rank))
    assert holds(torch.cat(tensors), torch.arange(size))
    dist.reduce_scatter_single(tensor, full(size * size, 3))
    assert holds(tensor, 3 * size)
    dist.all_to_all_single(tensor, full(size, rank))
    assert holds(tensor, torch.arange(size))
    receive = dist.P2POp(dist.irecv, tensor, (rank - 1) % size)
    send = dist.P2POp(dist.isend, full(size, rank), (rank + 1) % size)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    assert holds(tensor, (rank - 1) % size)
    dist.barrier()


class Scales(torch.nn.Module):
    """Each weight's gradient is the input times the weight's number."""

    def __init__(self, length):
        super().__init__()
        self.weights = torch.nn.ParameterList(full(length, 1) for _ in range(3))

    def forward(self, values):
        return sum((weight * values).sum() * number for number, weight in enumerate(self.weights))


def train(rank, size, hook=None):
    length = 1 << 18
    model = DistributedDataParallel(Scales(length), bucket_cap_mb=1)
    if hook:
        model.register_comm_hook(None, hook)
    # DDP makes new buckets after the first step.
    for step in range(3):
        model.zero_grad()
        model(full(length, rank + step)).backward()
        for number, weight in enumerate(model.parameters()):
            assert holds(weight.grad, number * (step + (size - 1) / 2))


def control(rank, size, is_bound):
    init(rank, size, "nccl", is_bound)
    dist.all_reduce(tensor := full(8, rank + 1))
    assert holds(tensor, 3)

    release = standin.gate()
    tensor[::2].copy_(full(4, 5, torch.int64))
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    assert standin.peek(tensor).eq(3).all()
    release()
    assert holds(tensor, torch.tensor([10, 6] * 4))

    with standin.capturing():
        assert torch.cuda.is_current_stream_capturing()
        dist.all_reduce(tensor)
    other_collectives(rank, size)
    group = dist.new_group([1])
    if rank == 1:
        dist.all_reduce(tensor, group=group)
    train(rank, size)
    dist.destroy_process_group()


@pytest.mark.parametrize("is_bound", [False, True], ids=["unbound", "device_id"])
def test_plain_nccl_works_on_the_stand_in(is_bound):
    run(control, is_bound)
