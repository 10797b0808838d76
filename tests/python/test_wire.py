"""Gradients on a lossy wire, by the program's choice or by `swml run --wire`."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import ranks
import swml

WIRES = ["bf16", "mxfp8"]
# The low bits of a float32 that each wire leaves zero, and the error that it may have in all.
DROPPED = {"mxfp8": (1 << 20) - 1, "bf16": (1 << 16) - 1}
ERROR = {"mxfp8": 0.1, "bf16": 0.01, None: 1e-5}


def wire_of(values):
    """Tells by their bits how the values have travelled."""
    bits = values.flatten().view(torch.int32)
    return next((name for name, mask in DROPPED.items() if not (bits & mask).any()), None)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 63), nn.Tanh(), nn.Linear(63, 33))


def batches(size):
    return torch.randn(size, 8, 32, generator=torch.Generator().manual_seed(1))


def loss(model, batch):
    return model(batch).square().mean()


def flat(tensors):
    whole = (it.full_tensor() if hasattr(it, "full_tensor") else it for it in tensors)
    return torch.cat([it.detach().flatten() for it in whole])


def gradients(model, batch):
    model.zero_grad()
    loss(model, batch).backward()
    return flat(it.grad for it in model.parameters())


def assert_near(values, exact, wire):
    assert wire_of(values) == wire
    assert (values - exact).norm() <= ERROR[wire] * exact.norm()


def assert_gradients_take(wire, model):
    everyones = batches(dist.get_world_size())
    assert_near(
        gradients(model, everyones[dist.get_rank()]), gradients(new_model(), everyones), wire
    )


def assert_a_sum_is_exact(*_):
    metrics = torch.full([1000], 1 + 2**-20)
    dist.all_reduce(metrics)
    assert metrics.eq(dist.get_world_size() * (1 + 2**-20)).all()


def start(rank, size, wire, backend="gloo under swml run"):
    """From here on `said` has standard error."""
    os.dup2(os.open(ranks.directory() / f"log-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["SWML_RUN_WIRE"] = wire
    return ranks.world(rank, size, backend=backend)


def said():
    return (ranks.directory() / "log-0").read_text()


def sharded(shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = new_model()
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def by_choice(rank, size):
    import swml.torch

    with ranks.world(rank, size):
        for dtype in torch.float32, torch.bfloat16:
            values = batches(8 * size).view(size, -1).to(dtype)
            exact, own = values.float().mean(0), values[rank]
            swml.torch.all_reduce_mxfp8(own, dist.ReduceOp.AVG, async_op=True).wait()
            assert_near(own.float(), exact, "mxfp8")
        assert_a_sum_is_exact()
        with pytest.raises(ValueError, match="SUM and AVG"):
            swml.torch.all_reduce_mxfp8(own, dist.ReduceOp.MAX)

        model = DistributedDataParallel(new_model())
        model.register_comm_hook(None, swml.torch.mxfp8_hook)
        assert_gradients_take("mxfp8", model)

        # Of the two, one has only shards and the other only replicas.
        models = sharded((size,)), sharded((size, 1))
        for model, other in models, reversed(models):
            for wire in *WIRES, None:
                swml.torch.set_fsdp_wire(model, wire)
                assert_gradients_take(wire, model)
                assert_gradients_take(None, other)
        with pytest.raises(ValueError, match="fp8"):
            swml.torch.set_fsdp_wire(model, "fp8")
        with pytest.raises(ValueError, match="fully_shard"):
            swml.torch.set_fsdp_wire(new_model(), "bf16")


def test_a_program_chooses_the_wire_of_a_call_or_a_model(daemon):
    ranks.run(by_choice, 2, env=daemon.env)


def only_gradients(rank, size, wire):
    with start(rank, size, wire):
        ddp = DistributedDataParallel(new_model(), find_unused_parameters=True)
        static = DistributedDataParallel(new_model(), static_graph=True)
        fsdp = sharded((size,))
        # These run in the midst of the gradients' calls.
        fsdp.set_all_reduce_hook(assert_a_sum_is_exact)
        for model in ddp, fsdp:
            next(model.parameters()).register_post_accumulate_grad_hook(assert_a_sum_is_exact)
        compiled = torch.compile(DistributedDataParallel(new_model()), backend="eager")
        for model in ddp, static, copy.deepcopy(ddp), compiled, fsdp, sharded((size, 1)):
            # DDP rebuilds its buckets after the first step.
            for _ in range(2):
                assert_gradients_take(wire, model)
            assert flat(model.parameters()).equal(flat(new_model().parameters()))
            assert model(batches(1)).equal(new_model()(batches(1)))
            assert_a_sum_is_exact()
        check_overflow(rank, DistributedDataParallel(new_model()))
        check_overflow(rank, sharded((size,)))
        check_uneven_inputs(rank, wire)
        check_what_stays_exact()
    assert said().count(f"swml: gradients travel as {wire}\n") == 1


def check_overflow(rank, model):
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for overflows, scale in (True, 2), (False, 2):
        optimizer.zero_grad()
        output = model(batches(1))
        # Only one output's gradients overflow, and only on one rank.
        weights = torch.ones(33)
        weights[0] = torch.inf if overflows and rank == 1 else 1
        scaler.scale((output * weights).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
        assert flat(model.parameters()).equal(flat(new_model().parameters())) == overflows


def check_uneven_inputs(rank, wire):
    model = DistributedDataParallel(new_model())
    with model.join(divide_by_initial_world_size=False):
        if rank == 0:
            assert_near(gradients(model, batches(1)), gradients(new_model(), batches(1)), wire)


def check_what_stays_exact():
    def hook(group, bucket):
        assert_a_sum_is_exact()
        return default_hooks.allreduce_hook(group, bucket)

    model = DistributedDataParallel(new_model())
    with torch.no_grad():
        model(batches(1))
    model.register_comm_hook(None, hook)
    assert_gradients_take(None, model)
    gradients(DistributedDataParallel(new_model().double()), batches(1).double())
    dist.barrier()
    assert "its own communication hook as they are" in said()
    assert said().count("leaves gradients of torch.float64 as they are") == 1


@pytest.mark.parametrize("wire", WIRES)
def test_the_option_rounds_gradients_and_nothing_else(daemon, wire):
    ranks.run(only_gradients, 2, wire, env=daemon.env)


def by_hand(rank, size):
    with start(rank, size, "bf16"):
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        # Steps on a rank's own gradients are no fault.
        for _ in range(3):
            gradients(model, batches(1))
            assert_a_sum_is_exact()
            optimizer.step()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        with pytest.raises(swml.Error, match=r"cannot tell.*all_reduce_bf16"):
            optimizer.step()


def warm_up(rank, size):
    with start(rank, size, "bf16"):
        _model, probe = DistributedDataParallel(new_model()), new_model()
        optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
        for _ in range(3):
            gradients(probe, batches(1))
            dist.all_reduce(torch.ones(sum(it.numel() for it in probe.parameters())))
            optimizer.step()
        assert_a_sum_is_exact()


def test_a_ddp_program_may_first_train_something_else_and_sum_its_metrics():
    ranks.run(warm_up, 2)


def test_gradients_that_a_program_reduces_itself_are_refused():
    ranks.run(by_hand, 2)


def refused(rank, size, wires, error, cause):
    from swml.torch import _run

    _run._ARRIVAL_TIMEOUT = timedelta(seconds=0.2 if None in wires else ranks.HANG_SECONDS)
    if wires[rank] is None:
        ranks.init(rank, size, backend="gloo")
        ranks.wait_until((ranks.directory() / "refused").exists)
        return
    with pytest.raises(error, match=cause), start(rank, size, wires[rank]):
        pass
    (ranks.directory() / "refused").touch()


def test_ranks_that_disagree_get_an_error():
    ranks.run(refused, 2, ["", "bf16"], swml.MismatchError, "0 has no --wire.*1 has --wire bf16")
    ranks.run(refused, 2, ["bf16", None], swml.Error, "not all ranks run under")


def test_the_run_does_not_go_on_without_swml():
    env = {"SWML_CONTROLLER": "127.0.0.1:1", "SWML_EMBED": "0", "SWML_TIMEOUT": "0.2"}
    ranks.run(refused, 2, ["bf16"] * 2, swml.Error, "not started. Rank 0: no answer", env=env)
