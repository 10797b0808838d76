"""Gradients of PyTorch's parallel wrappers against those of one process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 3))


def batches(size, step):
    return torch.randn(size, 8, 64, generator=torch.Generator().manual_seed(step))


def loss(model, batch):
    return model(batch).square().mean()


def check_gradients(wrapped, rank, size, read=lambda gradient: gradient, **tolerance):
    """DDP rebuilds its buckets after the first step, so there are several."""
    for step in range(3):
        alone = new_model()
        loss(alone, batches(size, step)).backward()
        wrapped.zero_grad()
        loss(wrapped, batches(size, step)[rank]).backward()
        for ours, reference in zip(wrapped.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(read(ours.grad), reference.grad, **tolerance)


def counters(group=None):
    import swml.torch

    return swml.torch.statistics(group)


GRADIENT_BYTES = 3 * sum(parameter.nbytes for parameter in new_model().parameters())


def ddp(rank, size, options):
    with ranks.world(rank, size):
        model = DistributedDataParallel(new_model(), bucket_cap_mb=0.1, **options)
        before = counters()
        check_gradients(model, rank, size)
        assert counters().swml_bytes - before.swml_bytes >= GRADIENT_BYTES
        assert counters().gloo_bytes - before.gloo_bytes < 1000


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp_has_the_gradients_of_one_process_and_they_pass_the_daemon(daemon, option):
    before = daemon.bytes_received()
    ranks.run(ddp, 3, {option: True} if option else {}, env=daemon.env)
    assert daemon.bytes_received() - before >= 3 * GRADIENT_BYTES


def test_ddp_needs_no_daemon():
    ranks.run(ddp, 3, {})


def hook(rank, size, name, tolerance):
    import swml.torch

    with ranks.world(rank, size, backend="gloo"):
        with pytest.raises(ValueError, match="new_group"):
            swml.torch.statistics()
        model = DistributedDataParallel(new_model(), bucket_cap_mb=0.1)
        group = dist.new_group(backend="swml")
        model.register_comm_hook(group, getattr(swml.torch, name))
        check_gradients(model, rank, size, **tolerance)

        table = DistributedDataParallel(nn.Embedding(size, 1, sparse=True))
        table.register_comm_hook(group, getattr(swml.torch, name))
        table(torch.tensor([rank])).sum().backward()
        assert table.module.weight.grad.to_dense().flatten().tolist() == [1 / size] * size


def test_the_hooks_average_beside_another_back_end_and_bf16_halves_the_bytes(daemon):
    counts = [daemon.bytes_received()]
    for name, tolerance in ("allreduce_hook", {}), ("bf16_hook", {"rtol": 2**-6, "atol": 1e-3}):
        ranks.run(hook, 2, name, tolerance, env=daemon.env)
        counts.append(daemon.bytes_received())
    assert counts[1] - counts[0] >= 2 * GRADIENT_BYTES
    assert counts[2] - counts[1] == pytest.approx((counts[1] - counts[0]) / 2, rel=0.5)


def as_on_gloo(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def power_sgd(model, group):
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def builtin_fp16(model, _):
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)

    def trained(group, set_up, is_divided_by_all):
        model = DistributedDataParallel(new_model(), process_group=group)
        set_up(model, group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        # One rank runs out of input first.
        with model.join(divide_by_initial_world_size=is_divided_by_all):
            for step in range(3 + rank):
                optimizer.zero_grad()
                loss(model, batches(size, step)[rank]).backward()
                optimizer.step()
        return model.state_dict()

    with ranks.world(rank, size):
        gloo = dist.new_group(backend="gloo")
        for set_up in (
            lambda *_: None,
            lambda model, group: model.register_comm_hook(group, default_hooks.fp16_compress_hook),
            builtin_fp16,
            power_sgd,
        ):
            torch.testing.assert_close(trained(None, set_up, True), trained(gloo, set_up, True))
        torch.testing.assert_close(*(trained(it, lambda *_: None, False) for it in (None, gloo)))


def test_pytorchs_hooks_and_uneven_inputs_train_as_on_gloo():
    ranks.run(as_on_gloo, 2)


def power_sgd_in_buckets(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    with ranks.world(rank, size):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(20):
            model.zero_grad()
            loss(model, batches(size, step)[rank]).backward()
        assert len(state.p_memory_dict) > 4
        return [parameter.grad.tolist() for parameter in model.parameters()]


def test_power_sgd_works_with_several_buckets():
    first, second = ranks.run(power_sgd_in_buckets, 2)
    assert first == second


def compiled(rank, size, backend):
    with ranks.world(rank, size, backend=backend):
        model = torch.compile(DistributedDataParallel(new_model()), backend="aot_eager")
        check_gradients(model, rank, size)
        assert counters().swml_bytes >= GRADIENT_BYTES
        # A buffer makes DDP broadcast inside the compiled code.
        model = torch.compile(DistributedDataParallel(nn.BatchNorm1d(64)), backend="aot_eager")
        for step in range(2):
            loss(model, batches(size, step)[rank]).backward()


@pytest.mark.parametrize("backend", ["swml", "gloo under swml run"])
def test_ddp_can_be_compiled(backend):
    ranks.run(compiled, 2, backend)


def zero(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with ranks.world(rank, size):
        model, alone = DistributedDataParallel(new_model()), new_model()
        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        whole = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
        own = torch.stack([batches(size, step)[rank] for step in range(3)])
        loader = torch.utils.data.DataLoader(
            own, None, num_workers=1, multiprocessing_context="fork"
        )
        for step, batch in enumerate(loader):
            for net, optimizer, data in (
                (model, sharded, batch),
                (alone, whole, batches(size, step)),
            ):
                optimizer.zero_grad()
                loss(net, data).backward()
                optimizer.step()
        torch.testing.assert_close(model.module.state_dict(), alone.state_dict())


def test_zero_with_a_forking_data_loader():
    ranks.run(zero, 2)


def fsdp(rank, size, backend):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    def losses_on(group, prefetches=False):
        model, losses = new_model(), []
        for module in model[0], model[2], model:
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
        model._set_unshard_async_op(prefetches)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            (its := loss(model, batches(size, 0)[rank])).backward()
            optimizer.step()
            losses.append(its.item())
        return losses

    with ranks.world(rank, size, backend="gloo"):
        on_gloo = losses_on(dist.group.WORLD)
    (ranks.directory() / "second").mkdir(exist_ok=True)
    os.environ["TEST_DIRECTORY"] += "/second"
    with ranks.world(rank, size, backend=backend):
        for prefetches in False, True:
            assert losses_on(dist.group.WORLD, prefetches) == pytest.approx(on_gloo, rel=1e-4)
        assert on_gloo[-1] < 0.9 * on_gloo[0]
        assert counters().swml_bytes > max(9 * counters().gloo_bytes, 8 * GRADIENT_BYTES)


@pytest.mark.parametrize("backend", ["swml", "gloo under swml run"])
def test_fsdp_reaches_gloos_losses_through_swml(backend):
    ranks.run(fsdp, 3, backend)


def hsdp(rank, size):
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    with ranks.world(rank, size):
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("replicate", "shard"))
        model = fully_shard(new_model(), mesh=mesh)
        check_gradients(model, rank, size, lambda gradient: gradient.full_tensor())
        assert counters(mesh.get_group("replicate")).swml_bytes >= GRADIENT_BYTES / 2

        checkpoint.save(model.state_dict(), checkpoint_id=ranks.directory() / "checkpoint")
        loaded = {name: torch.zeros_like(it) for name, it in new_model().state_dict().items()}
        checkpoint.load(loaded, checkpoint_id=ranks.directory() / "checkpoint")
        torch.testing.assert_close(loaded, new_model().state_dict())


def test_hsdp_and_its_checkpoint():
    ranks.run(hsdp, 4)


def test_the_example_learns_on_both_back_ends(daemon):
    example = Path(__file__).parents[2] / "examples/pytorch/train_digits.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    before = daemon.bytes_received()
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", example, "--epochs=2"],
        env=os.environ | daemon.env,
        text=True,
        timeout=2 * ranks.HANG_SECONDS,
    )
    accuracies = dict(re.findall(r"^(gloo|swml) .* ([\d.]+)%$", output, re.MULTILINE))
    assert {name for name, it in accuracies.items() if float(it) > 80} == {"gloo", "swml"}, output
    assert daemon.bytes_received() - before > 10**7
