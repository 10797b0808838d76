"""The CUDA path, with PyTorch's real CUDA build on the stand-in of cuda/.

Its name keeps it out of a plain run: `tests/python/run pytorch-newest tests/python/cuda_suite.py`.
"""

import ctypes
import faulthandler
import itertools
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ranks
import swml.torch
from cuda import standin
from swml.torch import _backend, _build, _run

# These are numbers of floats. The first is the least that is staged.
STAGED = 1 << 14
MIB = 1 << 18
CHUNK = 4 * MIB - 1024

WITH_AND_WITHOUT_DEVICE_ID = pytest.mark.parametrize(
    "is_bound", [False, True], ids=["unbound", "device_id"]
)


@pytest.fixture(scope="session", autouse=True)
def preload(tmp_path_factory):
    """The ranks fork from a server, which starts with this environment."""
    # A rank that compiled the back end could be taken for one that hangs.
    _build.library()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(standin.build(tmp_path_factory.getbasetemp())))
        yield


def run(function, *args, devices=(0, 1), **options):
    """Runs a rank on each of those devices, or on none for None."""
    ranks.run(start, len(devices), devices, function, *args, **options)


def start(rank, size, devices, function, *args):
    faulthandler.enable()
    faulthandler.dump_traceback_later(ranks.HANG_SECONDS - 10)
    standin.start()
    if (device := devices[rank]) is not None:
        torch.cuda.set_device(device)
    function(rank, size, *args)
    if dist.is_initialized():
        dist.destroy_process_group()
    # A thread that chooses no device makes a context on the first, which takes memory there.
    assert standin.journal("context") == ([] if device is None else [(device,)])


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


class Scales(torch.nn.Module):
    """Each weight's gradient is the input times the weight's number."""

    def __init__(self, length):
        super().__init__()
        self.weights = torch.nn.ParameterList(full(length, 1) for _ in range(3))

    def forward(self, values):
        return sum((weight * values).sum() * number for number, weight in enumerate(self.weights))


def train(rank, size, hook=None, group=None):
    length = STAGED * 2
    model = DistributedDataParallel(Scales(length), bucket_cap_mb=0.1)
    if hook:
        model.register_comm_hook(group, hook)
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

    # A kernel that is missing must not pass for one that has run.
    with pytest.raises(RuntimeError, match="no kernel image"):
        tensor.exp()
    with (
        (ranks.directory() / "unread").open("wb", 0) as file,
        pytest.raises(OSError, match="Bad address"),
    ):
        file.write((ctypes.c_char * 1).from_address(tensor.data_ptr()))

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
    dist.barrier()
    group = dist.new_group([1])
    if rank == 1:
        dist.all_reduce(tensor, group=group)
    train(rank, size)


@WITH_AND_WITHOUT_DEVICE_ID
def test_plain_nccl_works_on_the_stand_in(is_bound):
    run(control, is_bound)


@contextmanager
def through(way, group=None, size=None):
    """The group's calls in the block all go that way, and have `size` bytes in all."""
    before, nccl_before = swml.torch.statistics(group), standin.journal("nccl")
    yield
    after = swml.torch.statistics(group)

    def rise(field):
        return getattr(after, field) - getattr(before, field)

    assert [it for it in ("swml", "gloo", "nccl") if rise(f"{it}_calls")] == [way]
    assert size in (None, rise(f"{way}_bytes"))
    # A call of one byte shows the back end when NCCL's earlier ones are done.
    calls = [it for it in standin.journal("nccl")[len(nccl_before) :] if it != ("allreduce", 1)]
    assert any(name not in ("init", "split") for name, _ in calls) == (way == "nccl")


def sum_ranks(group=None, length=STAGED, device="cuda"):
    tensor = torch.full((length,), float(dist.get_rank()), device=device)
    dist.all_reduce(tensor, group=group)
    assert holds(tensor, sum(dist.get_process_group_ranks(group or dist.group.WORLD)))


def assert_sums_go(way, group=None):
    with through(way, group, 4 * STAGED):
        sum_ranks(group)


def assert_is_plain_nccl(group=None):
    sum_ranks(group)
    assert standin.journal("nccl")[-1] == ("allreduce", 4 * STAGED)


def routes(rank, size, is_bound):
    init(rank, size, is_bound=is_bound)
    assert_sums_go("swml")
    with through("nccl", size=4 * (STAGED - 1)):
        sum_ranks(length=STAGED - 1)
    with through("nccl"):
        dist.all_reduce(tensor := full(STAGED, 3), dist.ReduceOp.PRODUCT)
        assert holds(tensor, 9)
    with through("nccl"), standin.capturing():
        dist.all_reduce(tensor)
    with through("nccl"), dist._coalescing_manager(device=tensor.device):
        dist.group.WORLD.allreduce([tensor])
    assert holds(tensor, 36)
    assert_sums_go("swml")
    with through("nccl"):
        other_collectives(rank, size)
    with through("nccl" if is_bound else "gloo"):
        dist.barrier()
    with through("swml", size=4):
        sum_ranks(length=1, device="cpu")
    with through("gloo", size=4):
        dist.broadcast(torch.ones(1), 0)


@WITH_AND_WITHOUT_DEVICE_ID
def test_only_large_sums_leave_nccl(daemon, is_bound):
    before = daemon.bytes_received()
    run(routes, is_bound, env=daemon.env)
    assert daemon.bytes_received() - before >= 4 * 4 * STAGED


def hosts(rank, size, are_several):
    # From 2.16 on, NCCL's back end takes its device from this or the rank, if it has no device_id.
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    if are_several:
        ranks.become_host(rank)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    init(rank, size)
    assert_sums_go("swml" if are_several else "nccl")
    assert (pinned_peak() > 0) == are_several
    for group in dist.group.WORLD, dist.new_group():
        # PyTorch and its tools look the back end up all the time.
        group._get_backend(torch.device("cuda"))
        with through("nccl", group):
            sum_ranks(group, length=1)


@pytest.mark.parametrize("are_several", [False, True], ids=["one", "several"])
def test_sums_leave_nccl_only_between_hosts(are_several):
    run(hosts, are_several, devices=(1, 0))


def without_a_gpu(rank, size):
    init(rank, size)
    for group in None, dist.new_group():
        sum_ranks(group, device="cpu")
        dist.broadcast(torch.ones(1), 0, group)
        dist.barrier(group)
    DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
    assert not standin.journal("nccl")


def test_a_program_for_cpus_touches_no_gpu(daemon):
    run(without_a_gpu, devices=(None, None), env=daemon.env)


def only_for_the_host(rank, size):
    init(rank, size, "cpu:swml,cuda:nccl", is_bound=True)
    for group in None, dist.new_group():
        assert_is_plain_nccl(group)
        with through("swml", group):
            sum_ranks(group, device="cpu")
        assert swml.torch.statistics(group).swml_calls == 1


def test_cuda_can_be_left_to_nccl(daemon):
    run(only_for_the_host, env=daemon.env)


def use_subgroups(rank, is_bound, backend):
    groups = [dist.new_group(), dist.new_group([1, 2])]
    if is_bound:
        groups.append(dist.split_group(split_ranks=[[0, 3], [1, 2]]))
        groups.append(dist.split_group(groups[-1], [[0, 1]]))
        groups.append(dist.split_group(split_ranks=[[0, 1, 3]]))
    groups += init_device_mesh("cuda", (2, 2)).get_all_groups()
    for group in groups:
        if isinstance(group, dist.ProcessGroup):
            assert dist.get_backend(group) == backend
            assert_sums_go("swml", group)
            with through("nccl", group):
                sum_ranks(group, length=1)


def subgroups(rank, size, is_bound):
    init(rank, size, is_bound=is_bound)
    use_subgroups(rank, is_bound, "swml")
    group = dist.new_group([0, 1], backend="nccl")
    if rank < 2:
        assert_is_plain_nccl(group)
    assert_sums_go("swml")


@WITH_AND_WITHOUT_DEVICE_ID
def test_subgroups_have_swml_and_nccl(daemon, is_bound):
    run(subgroups, is_bound, devices=(0, 1, 0, 1), env=daemon.env)


def adopt_groups():
    """The hook of `swml run --no-nccl` does this."""
    os.environ["NCCL_ENV_PLUGIN"] = "none"
    c10d._new_process_group_helper = partial(_run.new_group, c10d._new_process_group_helper)


def adopted_nccl(rank, size, is_bound):
    adopt_groups()
    init(rank, size, "nccl", is_bound)
    assert dist.get_backend() == "nccl"
    assert_sums_go("swml")
    with through("nccl"):
        other_collectives(rank, size)
    use_subgroups(rank, is_bound, "nccl")
    train_through_swml(rank, size)


@WITH_AND_WITHOUT_DEVICE_ID
def test_swml_run_wraps_nccl(daemon, is_bound):
    run(adopted_nccl, is_bound, devices=(0, 1, 0, 1), env=daemon.env)


def adopted_on_one_host(rank, size):
    adopt_groups()
    init(rank, size, "nccl", is_bound=True)
    assert_is_plain_nccl()
    gloo = dist.new_group(backend="gloo")
    assert dist.get_backend(gloo) == "gloo"
    # Gloo would take a CUDA tensor of any size through the host too.
    with through("swml", gloo):
        sum_ranks(gloo, length=1)
        sum_ranks(gloo, length=0)
    tensor = full(STAGED, 0)
    standin.linger()
    dist.broadcast(tensor.fill_(rank + 1), 1, gloo, async_op=True)
    dist.all_reduce(tensor, group=gloo)
    assert holds(tensor, 4)


def test_swml_run_on_one_host_wraps_only_gloo():
    # Gloo's own threads make a context on the first device when they run a future's callback.
    run(adopted_on_one_host, devices=(0, 0))


def pinned_peak():
    changes = (size for kind, size in standin.journal("allocate") if kind == "pinned")
    return max(itertools.accumulate(changes, initial=0))


def staged_copies():
    return [it for it in standin.journal("copy") if "pinned" in it]


def staging_streams(group=None):
    """Returns the streams on which the group copies down and up."""
    sum_ranks(group)
    (_, down, *_), (_, up, *_) = staged_copies()[-2:]
    return torch.cuda.ExternalStream(down), torch.cuda.ExternalStream(up)


def linger_on(*streams):
    for stream in streams:
        with torch.cuda.stream(stream):
            standin.linger()


def chunks(rank, size):
    init(rank, size)
    # The last is longer than the pool.
    for length in CHUNK - 1, CHUNK, CHUNK + 1, 9 * CHUNK + 5:
        values = torch.arange(length, dtype=torch.int32)
        dist.all_reduce(tensor := (values + rank).cuda())
        assert holds(tensor, 2 * values + 1)
    assert pinned_peak() <= 32 << 20
    devices, streams, _, _, sizes = zip(*staged_copies(), strict=True)
    assert set(devices) == {rank}
    assert len(set(streams)) == 2
    assert 0 not in streams
    assert max(sizes) == 4 * CHUNK


def test_chunks_pass_through_a_bounded_pool(daemon):
    run(chunks, env=daemon.env)


def layouts(rank, size):
    init(rank, size)
    streams = staging_streams()
    values = torch.arange(2.0 * STAGED)
    with through("swml"):
        memory = (values + rank).cuda()
        linger_on(*streams)
        dist.all_reduce(memory[::2])
        assert standin.peek(memory)[::2].equal(2 * values[::2] + 1)
        assert holds(memory[1::2], values[1::2] + rank)

        # The ranks differ in their strides.
        matrix = values.view(2, -1)
        tensor = matrix.cuda() if rank else matrix.T.contiguous().cuda().T
        dist.all_reduce(tensor)
        assert holds(tensor, 2 * matrix)

        # Each part alone would go to NCCL.
        parts = [full(STAGED // 2, 1), full(STAGED, 2)[::2], full(0, 0), full(3, 3)]
        with dist._coalescing_manager():
            for part in parts:
                dist.all_reduce(part)
        assert all(map(holds, parts, [2, 4, 0, 6]))

        for dtype in torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.float64:
            dist.all_reduce(tensor := full(4 * STAGED, 100 + 3 * rank, dtype), dist.ReduceOp.AVG)
            assert holds(tensor, 101.5 if dtype.is_floating_point else 101)


def test_strided_and_coalesced_tensors_and_averages(daemon):
    run(layouts, env=daemon.env)


def waits(rank, size):
    init(rank, size)
    down, up = staging_streams()
    side = torch.cuda.Stream()

    def begin(late=up, async_op=True):
        with torch.cuda.stream(side):
            tensor = full(STAGED, 0)
            linger_on(late)
            return tensor, dist.all_reduce(tensor.fill_(rank + 1), async_op=async_op)

    # No call may wait for the default stream, which is not its own.
    release = standin.gate()
    for late in side, down, up:
        tensor, _ = begin(late, async_op=False)
        assert standin.peek(tensor).eq(3).all()

    tensor, work = begin()
    work.wait()
    assert standin.peek(tensor).eq(3).all()

    tensor, work = begin()
    # Only a future that has the device makes its user's stream wait for a callback's.
    doubled = work.get_future().then(lambda it: (standin.linger(), it.value()[0] * 2)[1])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert holds(doubled.wait(), 6)
    release()

    with torch.cuda.stream(side):
        linger_on(up)
        result = functional.all_reduce(full(STAGED, rank + 1), "sum", dist.group.WORLD)
        assert holds(functional.wait_tensor(result), 3)

    tensor, _ = begin()
    dist.barrier()
    assert standin.peek(tensor).eq(3).all()

    for synchronize in torch.cuda.synchronize, torch.accelerator.synchronize:
        tensor, _ = begin()
        synchronize()
        assert standin.peek(tensor).eq(3).all()


def test_a_call_waits_for_its_stream_and_ends_when_its_result_is_back(daemon):
    run(waits, env=daemon.env)


def independent_groups(rank, size):
    init(rank, size)
    other = dist.new_group()
    assert len({it.cuda_stream for it in (*staging_streams(), *staging_streams(other))}) == 4
    with torch.cuda.stream(torch.cuda.Stream()):
        release = standin.gate()
        work = dist.all_reduce(tensor := full(STAGED, rank + 1), async_op=True)
    sum_ranks(other)
    assert not work.is_completed()
    release()
    work.wait()
    assert holds(tensor, 3)


def test_a_group_that_waits_for_the_gpu_holds_up_no_other(daemon):
    run(independent_groups, env=daemon.env)


def with_the_gil_held(rank, size):
    init(rank, size)
    # No other thread gets the GIL unless this one lets go of it.
    sys.setswitchinterval(10 * ranks.HANG_SECONDS)
    deadline = time.monotonic() + ranks.HANG_SECONDS / 2
    # Which thread drops a tensor last is a race, so this has many rounds.
    for length in [CHUNK + 1] + [STAGED] * 50:
        memory = torch.ones(2 * length).cuda()
        last = ctypes.c_float.from_address(standin.peek(memory)[-2:].data_ptr())
        dist.broadcast(memory[:1], 0)
        release = standin.gate()
        # The first call waits for NCCL, and the second for the first.
        dist.all_reduce(memory[-STAGED:], async_op=True)
        dist.all_reduce(memory[::2], async_op=True)
        release()
        while last.value != 4:
            assert time.monotonic() < deadline, "it never happened"
            standin.WITH_GIL.usleep(1000)


def test_staging_needs_no_gil(daemon):
    run(with_the_gil_held, env=daemon.env)


def order(rank, size):
    init(rank, size)
    _, up = staging_streams()
    sum_ranks(length=1)

    # Rank 1's own stream has nothing to wait for, but its NCCL waits for rank 0.
    tensor = full(STAGED, rank + 1)
    if rank == 0:
        standin.linger()
    dist.broadcast(tensor, 0, async_op=True)
    dist.all_reduce(tensor)
    assert holds(tensor, 2)

    tensor = full(STAGED, rank + 1)
    linger_on(up)
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather_single(gathered := full(size, 0), tensor[-1:])
    assert holds(gathered, 3)

    memory = full(2 * STAGED, 1)
    linger_on(up)
    dist.all_reduce(memory, async_op=True)
    dist.all_reduce(memory[STAGED:], async_op=True)
    dist.all_reduce(memory[::2], async_op=True).wait()
    assert holds(memory.view(2, -1, 2), torch.tensor([[[4, 2]], [[8, 4]]]))

    # Only on rank 0 is the first call slow, and yet the calls of its callback come second on both.
    tensors = [full(STAGED * number, number) for number in (1, 2, 3)]
    if rank == 0:
        linger_on(up)
    first = dist.all_reduce(tensors[0], async_op=True).get_future()
    second = first.then(lambda _: dist.all_reduce(tensors[1], async_op=True).get_future().wait())
    if rank == 1:
        second.wait()
    dist.all_reduce(tensors[2])
    second.wait()
    assert all(map(holds, tensors, [2, 4, 6]))


def test_calls_keep_their_order(daemon):
    run(order, env=daemon.env)


def begin_sum(group, lengths, device):
    tensors = [torch.ones(length, device=device) for length in lengths]
    return group.allreduce(tensors) if len(tensors) == 1 else group.allreduce_coalesced(tensors)


def different_lengths(rank, size, devices):
    init(rank, size)
    sum_ranks(device=devices[rank])
    for lengths in [
        ([8 * MIB], [4 * MIB]),
        ([CHUNK], [2 * CHUNK]),
        ([2 * CHUNK], [CHUNK]),
        ([CHUNK], [CHUNK + 1]),
        ([CHUNK - 1], [CHUNK]),
        ([CHUNK // 2] * 2, [CHUNK] * 2),
    ]:
        group = dist.new_group()
        # Each rank's second call would make up for what its first lacks.
        works = [begin_sum(group, lengths[it], devices[rank]) for it in (rank, 1 - rank)]
        with pytest.raises(swml.MismatchError):
            works[0].wait()
        with pytest.raises(swml.Error):
            works[1].wait()
        dist.barrier()
        dist.destroy_process_group(group)
    # Each group has given its pool back.
    assert pinned_peak() <= 2 * (32 << 20)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda")], ids="-".join)
def test_calls_of_different_lengths_never_meet(daemon, devices):
    run(different_lengths, devices, env=daemon.env)


def train_through_swml(rank, size, hook=None, group=None):
    before = swml.torch.statistics(group).swml_calls
    train(rank, size, hook, group)
    # The first step has one bucket, and the others have one for each weight.
    assert swml.torch.statistics(group).swml_calls - before == 7


def training(rank, size):
    init(rank, size, is_bound=True)
    for hook in None, swml.torch.allreduce_hook, swml.torch.bf16_hook, fp16_compress_hook:
        train_through_swml(rank, size, hook)
    dist.destroy_process_group()

    (ranks.directory() / "second").mkdir(exist_ok=True)
    os.environ["TEST_DIRECTORY"] += "/second"
    init(rank, size, "nccl", is_bound=True)
    train_through_swml(rank, size, swml.torch.allreduce_hook, dist.new_group(backend="swml"))


def test_ddp_gets_its_gradients(daemon):
    run(training, env=daemon.env)


def dead_rank(rank, size):
    init(rank, size)
    sum_ranks()
    if rank == 0:
        ranks.wait_until((ranks.directory() / "waiting").exists)
        os.kill(os.getpid(), signal.SIGKILL)
    # It needs more buffers than the pool has.
    work = dist.all_reduce(full(10 * CHUNK, 1), async_op=True)
    (ranks.directory() / "waiting").touch()
    with pytest.raises(swml.JobEndedError):
        work.wait()
    with pytest.raises(RuntimeError, match="rank 0"):
        work.get_future().wait()


def test_a_dead_rank_raises(daemon):
    run(dead_rank, env=daemon.env, killed=[0])


def endings(rank, size):
    init(rank, size)
    group = dist.new_group()
    sum_ranks(group, length=1)
    sum_ranks(group)
    release = standin.gate()
    work = dist.all_reduce(full(STAGED, 1), group=group, async_op=True)
    if rank == 1:
        group.abort()
    else:
        release()
    # On rank 1 the call's input never comes.
    with pytest.raises(swml.CancelledError if rank == 1 else swml.JobEndedError):
        work.wait()
    release()
    assert (("abort", 0) in standin.journal("nccl")) == (rank == 1)

    sum_ranks(length=1)
    standin.linger()
    dist.all_reduce(tensor := full(STAGED, rank + 1), async_op=True)
    dist.destroy_process_group()
    assert standin.peek(tensor).eq(3).all()
    assert ("destroy", 0) in standin.journal("nccl")


def test_abort_cancels_calls_and_destroy_finishes_them(daemon):
    run(endings, env=daemon.env)


def init_hosts(rank, hosts, backend="swml"):
    """The back end takes the ranks to be on those hosts, though its workers know better."""
    socket.gethostname = lambda: f"host-{hosts[rank]}"
    init(rank, len(hosts), backend, is_bound=True)


@contextmanager
def on_wire(number):
    set_wire = _backend.load().swml_torch_set_wire
    set_wire(number)
    yield
    set_wire(0)


def segments(size, dtype=torch.float32):
    """Each rank's values for a whole of at least 1 MiB, whose sums are exact in every type."""
    generator = torch.Generator().manual_seed(0)
    return size * torch.randint(-7, 8, (size, size, 2 * MIB // size), generator=generator).to(dtype)


@contextmanager
def on_rails(*nccl_calls):
    """The block has one call through swml, and only those of NCCL's."""
    before, nccl_before = swml.torch.statistics(), len(standin.journal("nccl"))
    yield
    after = swml.torch.statistics()
    assert (after.swml_calls, after.nccl_calls) == (before.swml_calls + 1, before.nccl_calls)
    calls = standin.journal("nccl")[nccl_before:]
    assert [it for it in calls if it not in [("allreduce", 1), ("init", 2)]] == list(nccl_calls)


def rails(rank, size, backend):
    if backend == "nccl":
        adopt_groups()
    init_hosts(rank, [0, 0, 1, 1], backend)
    for dtype, op, reduce in [
        (torch.float32, dist.ReduceOp.SUM, torch.sum),
        (torch.bfloat16, dist.ReduceOp.AVG, torch.mean),
        (torch.int64, dist.ReduceOp.MAX, torch.amax),
    ]:
        values = segments(size, dtype)
        whole, half = values[rank].cuda(), values[rank].nbytes // 2
        with on_rails(("reduce_scatter", half)):
            dist.reduce_scatter_single(whole[rank], whole, op)
        assert holds(whole[rank], reduce(values, 0)[rank])
        with on_rails(("allgather", half)):
            dist.all_gather_single(whole, whole[rank])
        assert holds(whole, reduce(values, 0))
        # Only a rail's segments cross PCIe.
        assert [it[-1] for it in staged_copies()[-4:]] == [half, half // 2, half // 2, half]

    values = segments(size, torch.int16)[0]
    listed = [torch.zeros_like(it).cuda() for it in values]
    with on_rails(("allgather", values.nbytes // 2)):
        dist.all_gather(listed, values[rank].repeat_interleave(2).cuda()[::2], async_op=True).wait()
    assert all(map(holds, listed, values))

    whole = segments(size, torch.int32)[rank].cuda()
    with through("nccl"):
        dist.reduce_scatter_single(whole[rank], whole, dist.ReduceOp.AVG)
        dist.reduce_scatter_single(whole[rank], whole, dist.ReduceOp.PRODUCT)
        dist.all_gather_single(full(MIB - size, 0), full(MIB // size - 1, 0))
        with standin.capturing():
            dist.all_gather_single(whole, whole[rank])


@pytest.mark.parametrize("backend", ["swml", "nccl"])
def test_nccl_does_a_hosts_part_of_a_reduce_scatter_or_an_all_gather(backend):
    run(rails, backend, devices=(0, 1, 0, 1))


def without_rails(rank, size, hosts):
    init_hosts(rank, hosts)
    whole, part = full(size * MIB, 1 + 2**-10), full(MIB, 0)
    with through("nccl"):
        dist.reduce_scatter_single(part, whole)
        with on_wire(1):
            dist.all_gather_single(full(size * MIB, 0), part)
    assert holds(part, size * (1 + 2**-10))
    for wire in 1, 2:
        with on_wire(wire), through("swml" if len(set(hosts)) > 1 else "nccl"):
            dist.reduce_scatter_single(part.fill_(0), whole)
        assert holds(part, size) == (len(set(hosts)) > 1)


@pytest.mark.parametrize("hosts", [(0, 0), (0, 1), (0, 0, 1), (0, 1, 0, 1)], ids=str)
def test_otherwise_only_a_lossy_reduce_scatter_between_hosts_leaves_nccl(hosts):
    run(without_rails, hosts, devices=(0, 1, 0, 1)[: len(hosts)])


def rails_in_streams(rank, size):
    init_hosts(rank, [0, 0, 1, 1])
    whole, part, other = full(size * MIB, 0), full(MIB, 0), full(size * MIB, 0)
    dist.all_gather_single(whole, part)
    torch.cuda.synchronize()

    # The CPU waits for neither kind of call, and each has the input that its stream has made.
    release = standin.gate()
    dist.reduce_scatter_single(part, whole.fill_(1))
    work = dist.all_gather_single(whole, part, async_op=True)
    doubled = work.get_future().then(lambda it: it.value()[0] * 2)
    assert not work.is_completed()
    release()
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        assert holds(whole, 4) and holds(doubled.wait(), 8)

    # No call waits for the last, though each reads its result.
    def begin_late():
        with torch.cuda.stream(torch.cuda.Stream()):
            standin.linger()
            dist.reduce_scatter_single(part, whole, async_op=True)

    begin_late()
    dist.all_gather_single(other, part)
    assert holds(other, 16)
    for call, result in (dist.all_reduce, 64), (partial(dist.broadcast, src=0), 16):
        part.fill_(0).cpu()
        begin_late()
        call(part)
        assert holds(part, result)

    for call, result in (dist.all_reduce, 10), (partial(dist.broadcast, src=0), 1):
        part.fill_(rank + 1).cpu()
        with torch.cuda.stream(torch.cuda.Stream()):
            standin.linger()
            call(part, async_op=True)
        dist.all_gather_single(other, part)
        assert holds(other, result)

    # A rank that runs ahead of the network pins only so much memory: eight calls', and as much
    # again that the allocator has yet to take back.
    before = pinned_peak()
    standin.linger()
    for _ in range(30):
        dist.all_gather_single(other, part)
    assert pinned_peak() - before <= 17 * (4 << 20)


def test_streams_wait_for_a_reduce_scatter_or_an_all_gather_and_the_cpu_does_not():
    run(rails_in_streams, devices=(0, 1, 0, 1))


def failing_rail(rank, size):
    init_hosts(rank, [0, 1])
    whole, part = full(size * (MIB + rank), 1), full(MIB + rank, 1)
    with on_wire(1):
        release = standin.gate()
        dist.reduce_scatter_single(part, whole)
        release()
        assert part.cpu().isnan().all()
        for call in torch.cuda.synchronize, partial(dist.reduce_scatter_single, part, whole):
            with pytest.raises(swml.MismatchError):
                call()
    torch.cuda.synchronize()


def test_a_call_that_fails_in_its_stream_gives_nan_and_the_next_one_raises():
    run(failing_rail)
