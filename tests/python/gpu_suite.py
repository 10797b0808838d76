"""The back end and the NCCL plugin on a real GPU, which CI lacks.

One GPU is enough, since NCCL takes ranks with different NCCL_HOSTIDs for different nodes. It
needs a PyTorch with NCCL 2.28.7 or later: `tests/python/run /ITS/VENV tests/python/gpu_suite.py`.
"""

import ctypes
import os
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ranks
import swml
from swml.torch import _backend, statistics

PLUGIN = str(Path(swml.__file__).with_name("libnccl-net-swml.so"))
TYPES = torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64
# This many floats go through swml either way, and take the back end more than one chunk.
LONG = (5 << 18) + 3
# They take at least this many datagrams, even if the kernel merges those.
MERGED_DATAGRAMS = 4 * LONG >> 16
# It keeps a stream busy for about 50 ms.
CYCLES = 10**8


def start(rank, size, way, is_embedded, function):
    interface = "eth0" if is_embedded else "lo"
    if is_embedded:
        ranks.become_host(rank)
    os.environ.update(
        NCCL_HOSTID=f"node-{rank}", NCCL_SOCKET_IFNAME=interface, GLOO_SOCKET_IFNAME=interface
    )
    if way == "plugin":
        os.environ["NCCL_ENV_PLUGIN"] = PLUGIN
    torch.cuda.set_device(0)
    with ranks.world(rank, size, backend="swml" if way == "back_end" else "nccl"):
        before = udp_datagrams()
        function(rank, size)
        assert udp_datagrams() > before + MERGED_DATAGRAMS, "swml has had no long call"


@pytest.fixture(params=["back_end", "plugin"])
def way(request):
    return request.param


@pytest.fixture
def run(way, env):
    """Runs three ranks with the daemon, or two without."""
    return lambda function: ranks.run(start, 3 if env else 2, way, not env, function, env=env)


def udp_datagrams():
    """Those that have reached this network namespace. Neither NCCL nor Gloo sends any."""
    return int(re.search(r"^Udp: (\d+)", Path("/proc/self/net/snmp").read_text(), re.M)[1])


def values(rank, length, dtype=torch.float32):
    """Their sums and averages over two or three ranks are exact in every type."""
    generator = torch.Generator().manual_seed(rank)
    return (6 * torch.randint(-7, 8, (length,), generator=generator)).to("cuda", dtype)


def total(size, length):
    return sum(values(rank, length) for rank in range(size))


def sums(rank, size):
    operators = {
        dist.ReduceOp.SUM: lambda it: it.sum(0),
        dist.ReduceOp.AVG: lambda it: it.sum(0) / size,
        dist.ReduceOp.MIN: lambda it: it.amin(0),
        dist.ReduceOp.MAX: lambda it: it.amax(0),
    }
    for length in 1, 70_001, LONG:
        inputs = torch.stack([values(it, length, torch.float64) for it in range(size)])
        for dtype in TYPES:
            for op, reduce in operators.items():
                before, tensor = udp_datagrams(), values(rank, length, dtype)
                dist.all_reduce(tensor, op)
                assert torch.equal(tensor, reduce(inputs).to(dtype)), (length, dtype, op)
                assert length < LONG or udp_datagrams() > before + MERGED_DATAGRAMS // 4, (
                    dtype,
                    op,
                )


def test_every_type_and_operator_is_exact(run):
    run(sums)


def streams(rank, size):
    source, expected = values(rank, LONG), total(size, LONG)
    tensors, works = [torch.zeros_like(source) for _ in range(4)], []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for factor, tensor in enumerate(tensors):
            torch.cuda._sleep(CYCLES)
            torch.mul(source, factor, out=tensor)
            works.append(dist.all_reduce(tensor, async_op=True))
    for factor, (tensor, work) in enumerate(zip(tensors, works, strict=True)):
        work.wait()
        assert torch.equal(tensor, factor * expected)


def test_a_call_waits_for_its_stream_and_another_stream_for_the_call(run):
    run(streams)


def graphs(rank, size):
    source, expected = values(rank, LONG), total(size, LONG)
    dist.all_reduce(torch.ones(1, device="cuda"))
    dist.all_reduce(tensor := source.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    for factor in range(3):
        torch.mul(source, factor, out=tensor)
        graph.replay()
        assert torch.equal(tensor, factor * expected)
        dist.all_reduce(between := source.clone())
        assert torch.equal(between, expected)
    # NCCL does not end while a graph has its calls.
    graph.reset()


def test_a_captured_call_is_replayed_between_plain_ones(run):
    run(graphs)


def train(wrap, batches):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024) if it % 2 == 0 else torch.nn.Tanh() for it in range(7)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(10):
        optimizer.zero_grad()
        (model(batches) - batches).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(torch.eye(1024, device="cuda"))


def training(rank, size):
    batches = torch.stack([values(it, 8192).view(8, 1024) / 42 for it in range(size)])
    alone = train(lambda it: it, batches)
    mesh = init_device_mesh("cuda", (size,))
    for wrap in DistributedDataParallel, lambda it: fully_shard(it, mesh=mesh):
        torch.testing.assert_close(train(wrap, batches[rank]), alone)


def test_ddp_and_fsdp_train_as_one_process_does(run):
    run(training)


def start_on_two_hosts(rank, size, function, backend="swml"):
    """NCCL still takes each rank for a node, but its bytes stay within a host as they should."""
    host = rank * 2 // size
    if rank % (size // 2) == 0:
        ranks.become_host(host)
        (ranks.directory() / f"up-{host}").touch()
    else:
        ranks.wait_until((ranks.directory() / f"up-{host}").exists)
        first = next(ranks.directory().glob(f"{host}.*")).suffix[1:]
        with open(f"/proc/{first}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), ranks.CLONE_NEWNET) == 0
    os.environ.update(
        NCCL_HOSTID=f"node-{rank}", NCCL_SOCKET_IFNAME="eth0", GLOO_SOCKET_IFNAME="eth0"
    )
    torch.cuda.set_device(0)
    with ranks.world(rank, size, backend=backend):
        return function(rank, size)


def link_bytes():
    """Those that this host has received, once all ranks are done with their calls."""
    torch.cuda.synchronize()
    dist.barrier()
    received = int(re.search(r"eth0: *(\d+)", Path("/proc/self/net/dev").read_text())[1])
    dist.barrier()
    return received


def segments(rank, size):
    length = size * LONG
    source, expected = values(rank, length).view(size, -1), total(size, length).view(size, -1)
    for dtype in TYPES:
        for is_async in False, True:
            before, whole = link_bytes(), torch.zeros_like(source, dtype=dtype)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(CYCLES)
                dist.reduce_scatter_tensor(whole[rank], whole.copy_(source), async_op=is_async)
                work = dist.all_gather_into_tensor(whole, whole[rank], async_op=True)
            work.wait()
            assert torch.equal(whole, expected.to(dtype)), dtype
            # A ring would take 1.5 times the tensor.
            assert link_bytes() - before < 1.25 * whole.nbytes, dtype
    assert statistics().swml_calls == 4 * len(TYPES)

    before = link_bytes()
    _backend.load().swml_torch_set_wire(2)
    dist.reduce_scatter_tensor(part := torch.empty_like(source[0]), source)
    _backend.load().swml_torch_set_wire(0)
    torch.testing.assert_close(part, expected[rank], rtol=0, atol=42 * size / 8)
    assert link_bytes() - before < 0.2 * source.nbytes

    batches = torch.stack([values(it, 8192).view(8, 1024) / 42 for it in range(size)])
    mesh, calls = init_device_mesh("cuda", (size,)), statistics().swml_calls
    sharded = train(lambda it: shard_by_layer(it, mesh), batches[rank])
    torch.testing.assert_close(sharded, train(lambda it: it, batches))
    assert statistics().swml_calls > calls + 100


def shard_by_layer(model, mesh):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def test_reduce_scatter_and_all_gather_cross_the_link_once_for_each_host():
    ranks.run(start_on_two_hosts, 4, segments)


def restart(rank, size):
    source, expected = values(rank, LONG), total(size, LONG)
    for call in range(40):
        if call == 5:
            Path(os.environ["MIDWAY"]).touch()
        dist.all_reduce(tensor := source * call)
        assert torch.equal(tensor, expected * call)


def test_calls_outlive_their_only_daemon(way, daemon, tmp_path):
    def restart_daemon():
        ranks.wait_until((tmp_path / "midway").exists)
        daemon.close()
        daemon.start()

    (thread := threading.Thread(target=restart_daemon)).start()
    env = daemon.env | {"MIDWAY": str(tmp_path / "midway")}
    ranks.run(start, 3, way, False, restart, env=env)
    thread.join()
    assert daemon.bytes_received() > 4 * LONG
