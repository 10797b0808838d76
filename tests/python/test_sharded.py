"""Reduce-scatter and all-gather of host tensors, in each of PyTorch's forms."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import ranks
import swml
from test_collectives import FLOATS, REFERENCES, counters, inputs, late_on_rank_1

# PyTorch has renamed these.
gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def run_all(rank, size, *cases):
    """Cases share their ranks, which take longer to start than any case takes."""
    with ranks.world(rank, size):
        for case in cases:
            case(rank, size)
            assert counters().gloo_calls == 0, case


def reductions(rank, size):
    for dtype in torch.int32, torch.int64, *FLOATS:
        values = inputs(size, size, 1001).to(dtype)
        for op, reference in REFERENCES.items():
            expected = reference(values.double(), 0).to(dtype)[rank]
            whole, part = values[rank].clone(), torch.empty_like(expected)
            scatter(part, whole, op)
            assert part.equal(expected) and whole.equal(values[rank]), (dtype, op)
            work = dist.reduce_scatter(part.zero_(), [it.clone() for it in whole], op, None, True)
            assert work.get_future().wait()[0] is part and part.equal(expected), (dtype, op)
    for dtype in torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64:
        sign, large = -1 if dtype.is_signed else 1, min(torch.iinfo(dtype).max, 2**60) - size
        whole = torch.tensor([large + rank, sign * (rank == 0)] * size, dtype=dtype)
        scatter(part := torch.empty(2, dtype=dtype), whole, ReduceOp.AVG)
        assert part.tolist() == [large + (size - 1) // 2, 0], dtype
    scatter(torch.empty(0), torch.empty(0))


def gathers(rank, size):
    generator = torch.Generator().manual_seed(0)
    # Floats of these bits include NaNs with payloads, and subnormals.
    bits = torch.randint(256, (size, 16 * 333), generator=generator, dtype=torch.uint8)
    others = torch.uint8, torch.int16, torch.float8_e4m3fn, torch.complex128
    for dtype in torch.int32, torch.int64, *FLOATS, *others:
        part, whole = bits[rank].view(dtype), torch.zeros_like(bits)
        gather(whole.view(dtype), part)
        assert whole.equal(bits), dtype
        listed = [torch.empty_like(part) for _ in range(size)]
        work = dist.all_gather(listed, part, async_op=True)
        assert len(work.get_future().wait()) == len(work.result()) == size
        assert torch.stack([it.view(torch.uint8) for it in listed]).equal(bits), dtype
    gather(flags := torch.empty(size, dtype=torch.bool), torch.tensor(rank == 1))
    assert flags.tolist() == [it == 1 for it in range(size)]
    gather(torch.empty(0), torch.empty(0))
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * it for it in range(size)]


def coalesced(rank, size):
    values = [inputs(size, size, *shape).float() for shape in [(5, 2), (0,), (3,)]]
    parts = [torch.empty_like(it[0, 0]) for it in values]
    wholes = [it[rank].clone() for it in values]
    wholes[0] = wholes[0].mT.contiguous().mT
    before = counters().swml_calls
    with dist._coalescing_manager():
        for part, whole in zip(parts, wholes, strict=True):
            scatter(part, whole)
    assert all(part.equal(it.sum(0)[rank]) for part, it in zip(parts, values, strict=True))
    with dist._coalescing_manager():
        for part, whole in zip(parts, wholes, strict=True):
            gather(whole, part)
    assert all(whole.equal(it.sum(0)) for whole, it in zip(wholes, values, strict=True))
    lists = [[torch.empty_like(it) for it in parts] for _ in range(size)]
    dist.group.WORLD.allgather_coalesced(lists, parts).wait()
    assert all(map(torch.equal, map(torch.stack, zip(*lists, strict=True)), wholes))
    assert counters().swml_calls == before + 3

    whole = functional.all_gather_tensor(torch.tensor([rank]), 0, dist.group.WORLD)
    part = functional.reduce_scatter_tensor(whole, "sum", 0, dist.group.WORLD)
    assert part.tolist() == [size * rank]


def test_every_type_operator_and_form_goes_through_swml(env):
    ranks.run(run_all, 3, reductions, gathers, coalesced, env=env)


def layouts(rank, size):
    def strided(*shape):
        return torch.zeros(*shape, 2)[..., 0]

    def transposed(*shape):
        return torch.zeros(shape[::-1]).permute(*reversed(range(len(shape))))

    def unaligned(*shape):
        memory = bytearray(torch.zeros(shape).nbytes + 1)
        return torch.frombuffer(memory, dtype=torch.float32, offset=1).view(shape)

    values, makers = inputs(size, size, 4, 3).float(), [torch.zeros, strided, transposed, unaligned]
    # The ranks differ in their layouts.
    for new_whole in makers[rank:] + makers[:rank]:
        for new_part in makers:
            for wrap, to_part, to_whole in (
                (lambda it: it, scatter, gather),
                (list, dist.reduce_scatter, dist.all_gather),
            ):
                whole, part = new_whole(size, 4, 3).copy_(values[rank]), new_part(4, 3)
                to_part(part, wrap(whole))
                assert part.equal(values.sum(0)[rank])
                to_whole(wrap(whole), part)
                assert whole.equal(values.sum(0))

    # SyncBatchNorm gives this shape to every back end but one that is named "gloo".
    gather(whole := torch.zeros(1, 3 * size), torch.tensor(float(rank)).expand(3))
    assert whole.view(size, 3).equal(torch.arange(size).float()[:, None].expand(-1, 3))
    parameter = torch.ones(size, 2).t().requires_grad_()
    with torch.inference_mode():
        inferred = torch.ones(2, size).t()
    for whole in parameter, inferred:
        gather(whole, torch.zeros(2))
        assert not whole.any()
    assert parameter._version == 0


def overlaps(rank, size):
    length = 5000
    values = inputs(size, size * length).float()
    total = values.sum(0).view(size, length)
    # The first is how FSDP and DeepSpeed call, and needs no copy.
    for start in rank * length, (rank + 1) % size * length, 7:
        whole = values[rank].clone()
        part = whole[start : start + length]
        scatter(part, whole)
        expected = values[rank].clone()
        expected[start : start + length] = total[rank]
        assert whole.equal(expected), start
        gather(whole, part)
        assert whole.equal(total.flatten()), start


def test_tensors_may_have_any_layout_and_overlap():
    ranks.run(run_all, 2, layouts, overlaps)


def order(rank, size):
    with ranks.world(rank, size):
        # Each call reads what the last has written, or writes what that has read.
        for step in 1, 2:
            whole, part = torch.ones(4 * step)[::step], torch.zeros(2)
            go = late_on_rank_1(f"chain {step}")
            scatter(part, whole, async_op=True)
            dist.all_reduce(part, async_op=True)
            gather(whole, part, async_op=True)
            work = scatter(part, whole, async_op=True)
            assert rank == 1 or not work.is_completed()
            go()
            gather(last := torch.zeros(4), part)
            assert (whole.tolist(), last.tolist()) == ([4] * 4, [8] * 4)

        part, go = torch.tensor([10.0 * rank]), late_on_rank_1("gloo first")
        dist.broadcast(part, 1, async_op=True)
        work = gather(whole := torch.zeros(2), part, async_op=True)
        go()
        work.wait()
        assert whole.tolist() == [10, 10]

        # A sub-group's first call is slow, since it joins. Gloo must not overwrite its input.
        group, part = dist.new_group(), torch.tensor([rank + 1.0])
        work = gather(whole, part, group, async_op=True)
        dist.broadcast(part, 0, group)
        work.wait()
        assert whole.tolist() == [1, 2]

        # As on Gloo, the input of an unfinished call may be sent, or used for something else.
        part, other = torch.tensor([rank + 3.0]), torch.zeros(1)
        if rank == 1:
            dist.recv(other, 0)
        works = [gather(whole, part, async_op=True)]
        works.append(scatter(summed := torch.zeros(1), ones := torch.ones(2), async_op=True))
        ones.zero_()
        if rank == 0:
            dist.send(part, 1)
        for work in works:
            work.wait()
        assert (whole.tolist(), summed.item(), other.item()) == ([3, 4], 2, 3 * rank)

        # The program may drop the input, and the call does not keep it once it has ended.
        go, reference = late_on_rank_1("kept"), weakref.ref(part.untyped_storage())
        work = gather(whole, part.fill_(5), async_op=True)
        del part
        go()
        work.wait()
        del work
        assert whole.tolist() == [5, 5]
        ranks.wait_until(lambda: reference() is None)


def test_calls_on_the_same_memory_keep_their_order(env):
    ranks.run(order, 2, env=env)


def left_to_gloo(rank, size):
    with ranks.world(rank, size):
        scatter(part := torch.zeros(2), torch.full((2 * size,), 3.0), ReduceOp.PRODUCT)
        scatter(small := torch.zeros(2, dtype=torch.int8), torch.ones(2 * size, dtype=torch.int8))
        assert (part.tolist(), small.tolist()) == ([3**size] * 2, [size] * 2)
        uneven = [torch.zeros(1 + it) for it in range(size)]
        with pytest.raises((RuntimeError, ValueError), match="invalid tensor size"):
            dist.all_gather(uneven, uneven[rank])
        with pytest.raises(RuntimeError):
            gather(torch.zeros(2 * size + 1), torch.zeros(2))
        assert (counters().swml_calls, counters().gloo_calls) == (0, 4)
        gather(torch.zeros(2 * size), part)
        assert counters().swml_bytes == 4 * (2 + 2 * size)


def test_other_operators_and_uneven_lengths_are_left_to_gloo():
    ranks.run(left_to_gloo, 2)


def mismatches(rank, size):
    def call(function, length=2, dtype=torch.float32, **options):
        part, whole = torch.ones(length, dtype=dtype), torch.ones(size * length, dtype=dtype)
        tensors = {gather: (whole, part), scatter: (part, whole), dist.all_reduce: (whole,)}
        return lambda group: function(*tensors[function], group=group, **options)

    with ranks.world(rank, size):
        for calls in [
            (call(gather), call(scatter)),
            (call(scatter), call(dist.all_reduce)),
            (call(gather), call(gather, 3)),
            (call(gather), call(gather, 0)),
            (call(gather), call(gather, dtype=torch.int32)),
            (call(scatter), call(scatter, 3)),
            (call(scatter), call(scatter, op=ReduceOp.MAX)),
        ]:
            with pytest.raises(swml.MismatchError):
                calls[rank](dist.new_group())
            dist.barrier()


def test_ranks_that_differ_get_an_error(env):
    ranks.run(mismatches, 2, env=env)


def wires(rank, size):
    from swml.torch import _backend

    def is_rounded(call, dtype, *op):
        # A bfloat16 holds the first sum, and an 8-bit float holds neither.
        value = 1 + 2**-7 if dtype == torch.bfloat16 else 1 + 2**-10
        part = torch.full((1024,), value, dtype=dtype)
        whole = part.repeat(size)
        tensors = {gather: (whole, part), scatter: (part, whole), dist.all_reduce: (whole,)}[call]
        call(*tensors, *op)
        result = tensors[0] / (size if op == (ReduceOp.SUM,) else 1)
        assert result.sub(value).abs().max() < 2**-6
        return not result.eq(value).all()

    set_wire = _backend.load().swml_torch_set_wire
    for wire in 1, 2, 0:
        assert set_wire(wire) == (wire - 1) % 3
        for dtype in FLOATS:
            assert not is_rounded(gather, dtype)
            for call in scatter, dist.all_reduce:
                for op in REFERENCES:
                    as_bf16 = wire == 1 and dtype == torch.float32
                    adds = op in (ReduceOp.SUM, ReduceOp.AVG)
                    as_mxfp8 = wire == 2 and adds and dtype in (torch.float32, torch.bfloat16)
                    assert is_rounded(call, dtype, op) == (as_bf16 or as_mxfp8), (wire, dtype, op)


def test_a_lossy_wire_rounds_only_the_reductions_that_it_is_for(daemon):
    ranks.run(run_all, 2, wires, env=daemon.env)
