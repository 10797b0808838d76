"""The results of the back end's calls, and which of swml and Gloo makes them."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import ranks
import swml

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
REFERENCES = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.MIN: torch.amin,
    ReduceOp.MAX: torch.amax,
    ReduceOp.AVG: torch.mean,
}


def counters(group=None):
    import swml.torch

    return swml.torch.statistics(group)


def inputs(size, *shape):
    """Each rank's values, whose sums and averages are exact in every type."""
    return size * torch.randint(-9, 9, (size, *shape), generator=torch.Generator().manual_seed(1))


def types_and_operators(rank, size):
    with ranks.world(rank, size):
        import swml.torch

        calls = 0
        for dtype in torch.int32, torch.int64, *FLOATS:
            values = inputs(size, 3001).to(dtype)
            for op, reference in REFERENCES.items():
                for is_async in False, True:
                    tensor = values[rank].clone()
                    work = dist.all_reduce(tensor, op, async_op=is_async)
                    if is_async:
                        assert work.get_future().wait()[0] is tensor
                        assert work.is_completed()
                    assert torch.equal(tensor, reference(values.double(), 0).to(dtype)), (dtype, op)
                    calls += 1
        tensor = torch.tensor([1 + 2j])
        dist.all_reduce(tensor)
        assert tensor.item() == size * (1 + 2j)
        dist.all_reduce(torch.empty(0))
        assert functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist() == [size] * 2
        tensor = torch.tensor(rank)
        dist.group.WORLD.allreduce(tensor, ReduceOp.MAX).wait()
        assert tensor.item() == size - 1
        tensor = torch.tensor([1 + 2**-10])
        swml.torch.all_reduce_bf16(tensor)
        assert tensor.item() == size
        assert (counters().swml_calls, counters().gloo_calls) == (calls + 5, 0)
        assert dist.get_backend() == "swml"


def test_every_type_and_operator_goes_through_swml(env):
    ranks.run(types_and_operators, 3, env=env)


def layouts(rank, size):
    views = [
        lambda it: it.t(),
        lambda it: it[::2, 1::3],
        lambda it: it[1:3],
        lambda it: it[2, 2],
        lambda it: it[:0, ::2],
        lambda it: it._neg_view(),
    ]
    with ranks.world(rank, size):
        values = inputs(size, 6, 8).float()
        for view in views:
            tensor, expected = values[rank].clone(), values[rank].clone()
            view(expected).copy_(torch.stack([view(it) for it in values]).amax(0))
            dist.all_reduce(view(tensor), ReduceOp.MAX)
            assert torch.equal(tensor, expected)

        # Ranks may differ in layout and alignment.
        unaligned = torch.frombuffer(bytearray(4 * 48 + 1), dtype=torch.float32, offset=1)
        tensor = (unaligned.view(6, 8), torch.empty(8, 6).t())[rank].copy_(values[rank])
        dist.all_reduce(tensor)
        assert torch.equal(tensor, values.sum(0))

        parameter = torch.ones(2, 3).t().requires_grad_()
        with torch.inference_mode():
            inferred = torch.ones(2, 3).t()
        for tensor in parameter, inferred:
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.eq(size).all()
        assert parameter._version == 0

        tensor = values[rank].clone()
        with dist._coalescing_manager():
            for part in tensor[:2].t(), tensor[2], tensor[1:]:
                dist.all_reduce(part)
        assert torch.equal(tensor, values.sum(0))

        with pytest.raises(RuntimeError, match="single memory location"):
            dist.all_reduce(torch.ones(1).expand(4))
        assert counters().gloo_calls == 0


def test_views_and_coalesced_calls():
    ranks.run(layouts, 2)


def the_rest(rank, size):
    def calls(group):
        def mine(dtype=torch.float32):
            return torch.arange(1, 5).add(rank).to(dtype)

        results = [mine(), mine(torch.uint8), mine(torch.int32), mine(), mine().to_sparse()]
        dist.all_reduce(results[0], ReduceOp.PRODUCT, group)
        dist.all_reduce(results[1], group=group)
        dist.all_reduce(results[2], ReduceOp.BXOR, group)
        dist.broadcast(results[3], 1, group)
        dist.all_reduce(results[4], group=group)
        results += [torch.zeros(length) for length in (8, 2, 4, 4, 4, 4)]
        dist.reduce(results[5].add_(rank + 1), 1, group=group)
        dist.reduce_scatter_tensor(results[6], mine(), ReduceOp.PRODUCT, group, True).wait()
        dist.all_to_all_single(results[7], mine(), group=group)
        dist.scatter(results[8], [mine(), -mine()] if rank == 0 else None, 0, group)
        dist.gather(mine(), results[9:11] if rank == 1 else None, 1, group)
        results.append(mine())
        exchange = [(dist.isend, mine()), (dist.irecv, results[-1])]
        for work in dist.batch_isend_irecv([dist.P2POp(*it, 1 - rank, group) for it in exchange]):
            work.wait()
        dist.broadcast_object_list(objects := [f"rank {rank}"], 1, group)
        dist.barrier(group)
        return [it.to_dense().tolist() for it in results], objects

    with ranks.world(rank, size):
        dist.broadcast(torch.zeros(5), 0)
        assert (counters().gloo_calls, counters().gloo_bytes) == (1, 20)
        assert calls(None) == calls(dist.new_group(backend="gloo"))
        assert (counters().swml_calls, counters().gloo_calls) == (0, 16)


def test_everything_else_gives_what_gloo_gives():
    ranks.run(the_rest, 2)


def late_on_rank_1(name):
    """Rank 0 makes its next calls while the other rank has not made this one."""
    flag = ranks.directory() / name
    if dist.get_rank() == 1:
        ranks.wait_until(flag.exists)
    return flag.touch


def ordering(rank, size):
    with ranks.world(rank, size):
        tensor, go = torch.ones(6), late_on_rank_1("ours")
        parts = tensor[:4], tensor[2:], tensor[3::2]
        works = [dist.all_reduce(part, async_op=True) for part in parts]
        if rank == 0:
            assert not works[0].is_completed()
            with pytest.raises(RuntimeError, match="goes on"):
                works[0].wait(timedelta(milliseconds=10))
        go()
        works[-1].wait()
        assert tensor.tolist() == [2, 2, 4, 8, 2, 4]

        tensor, go = torch.tensor([10.0 * rank]), late_on_rank_1("gloo first")
        dist.broadcast(tensor, 1, async_op=True)
        work = dist.all_reduce(tensor, async_op=True)
        go()
        work.wait()
        assert tensor.item() == 20

        # A sub-group's first call is slow, since it joins.
        tensor, gathered = torch.ones(size), torch.zeros(size)
        dist.all_reduce(tensor, group=(group := dist.new_group()), async_op=True)
        dist.all_to_all_single(gathered, tensor, group=group)
        assert gathered.tolist() == [2, 2]
        tensor = tensor[:1]
        dist.all_reduce(tensor, group=(group := dist.new_group()), async_op=True)
        dist.barrier(group)
        assert tensor.item() == 4

        def again(_):
            return dist.all_reduce(tensor, async_op=True).get_future().wait()

        go = late_on_rank_1("callback")
        future = dist.all_reduce(tensor, async_op=True).get_future().then(again)
        go()
        assert future.wait()[0].item() == 16


def test_calls_on_the_same_memory_keep_their_order(env):
    ranks.run(ordering, 2, env=env)


def far_apart(rank, size):
    with ranks.world(rank, size):
        tensor, others, go = torch.ones(4), torch.ones(100), ranks.directory() / "go"
        if rank == 1:
            ranks.wait_until(go.exists)
        # A strided view is copied, so the worker cannot see that it shares memory with the others.
        for part in tensor, *others[:50], tensor[::2], *others[50:], tensor:
            work = dist.all_reduce(part, async_op=True)
        go.touch()
        work.wait()
        assert tensor.tolist() == [8, 4, 8, 4] and others.eq(size).all()


def test_calls_on_the_same_memory_keep_their_order_with_many_between_them():
    ranks.run(far_apart, 2)


def sub_groups(rank, size):
    with ranks.world(rank, size):
        members = [0, 1], [1, 2], [2]
        names = [counters().job]
        for group, its_ranks in [(dist.new_group(it), it) for it in members]:
            if rank not in its_ranks:
                continue
            dist.barrier(group)
            assert counters(group).shares == ()
            # Joining must not hold the caller up, since the other rank waits for this message.
            tensor, (first, *others) = torch.tensor([rank]), its_ranks
            if rank != first:
                dist.recv(torch.zeros(1), first)
            work = dist.all_reduce(tensor, group=group, async_op=True)
            for other in others if rank == first else ():
                dist.send(torch.zeros(1), other)
            work.wait()
            assert tensor.item() == sum(its_ranks)
            assert len(counters(group).shares) == 1
            names.append(counters(group).job)
        return names


def test_each_group_is_a_job_that_joins_at_its_first_allreduce(env):
    names = ranks.run(sub_groups, 3, env=env)
    assert len({name for own in names for name in own}) == 4


def retention(rank, size):
    with ranks.world(rank, size):
        tensor = torch.ones(4)
        dist.all_reduce(tensor, async_op=True).wait()
        reference = weakref.ref(tensor.untyped_storage())
        gc.disable()
        del tensor
        ranks.wait_until(lambda: reference() is None)
        dist.broadcast(tensor := torch.ones(4), 0, async_op=True).wait()
        reference = weakref.ref(tensor.untyped_storage())
        del tensor
        ranks.wait_until(lambda: reference() is None)
        tensor = torch.ones(4)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        reference = weakref.ref(tensor.untyped_storage())
        del tensor
        ranks.wait_until(lambda: reference() is None)


def test_a_finished_call_keeps_no_tensor():
    ranks.run(retention, 1)


def awaited_by_tensor(rank, size):
    def start(*tensors):
        if len(tensors) == 1:
            return dist.all_reduce(*tensors, async_op=True)
        return dist.group.WORLD.allreduce_coalesced(list(tensors))

    def late_on_rank_1(name):
        """Rank 1 makes its call only once rank 0 is in a wait, or has wrongly got past it."""
        flag = ranks.directory() / name
        if rank == 1:
            ranks.wait_until(flag.exists)
        else:
            threading.Timer(0.2, flag.touch).start()

    registered = torch._C._distributed_c10d._get_work_registry_size
    with ranks.world(rank, size), functional.allow_inflight_collective_as_graph_input_ctx():
        for name, tensors in {
            "flat": [torch.ones(4)],
            "strided": [torch.ones(8)[::2]],
            "coalesced": [torch.ones(2), torch.ones(3)],
        }.items():
            late_on_rank_1(name)
            start(*tensors)
            for tensor in reversed(tensors):
                assert functional.wait_tensor(tensor).eq(size).all(), name
            assert registered() == 0
            start(*tensors).wait()
            dist.all_reduce(tensors[0])
            assert registered() == 0

        late_on_rank_1("functional")
        for tensor in functional.all_reduce_coalesced([torch.ones(2)] * 2, "sum", dist.group.WORLD):
            assert tensor.tolist() == [size] * 2
        assert registered() == 0

        # The wait for one view must neither wait for another, nor hide it from wait_tensor.
        tensor = torch.ones(2)
        first = start(tensor[:1])
        if rank == 1:
            ranks.wait_until((ranks.directory() / "views").exists)
        start(tensor[1:])
        first.wait()
        if rank == 0:
            late_on_rank_1("views")
        assert functional.wait_tensor(tensor).tolist() == [size] * 2
        assert (registered(), counters().gloo_calls) == (0, 0)


def test_wait_tensor_waits_for_the_sum_and_no_call_stays_registered():
    ranks.run(awaited_by_tensor, 2)


def wrapped_on_one_rank(rank, size):
    with ranks.world(rank, size):
        first = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        second = functional.all_reduce(torch.full((2,), 10.0), "sum", dist.group.WORLD)
        tensors = (first, second.wait()) if rank == 0 else (first.wait(), second)
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        assert [tensor.tolist() for tensor in tensors] == [[4, 4], [40, 40]]
        assert counters().gloo_calls == 0


def test_the_result_of_a_functional_collective_takes_the_same_path_as_a_plain_tensor():
    ranks.run(wrapped_on_one_rank, 2)


def split(rank, size, backend):
    with ranks.world(rank, size, backend=backend):
        for members in [0, 1, 2], [0, 2], [1, 2], [1, 2]:
            if rank in members:
                # Some versions of PyTorch give each rank another name for the part.
                part = dist.group.WORLD.split_group(members, group_name=f"of {rank}")
                assert part.group_name == f"of {rank}"
                part.allreduce([tensor := torch.tensor([rank])]).wait()
                part.broadcast([first := torch.tensor([rank])]).wait()
                assert (tensor.item(), first.item()) == (sum(members), members[0])
                assert (counters(part).swml_calls, counters(part).gloo_calls) == (1, 1)
            dist.barrier()


@pytest.mark.parametrize("backend", ["swml", "gloo under swml run"])
def test_the_parts_of_a_split_group_sum_through_swml(backend):
    ranks.run(split, 3, backend)


def integer_averages(rank, size):
    with ranks.world(rank, size):
        for dtype in torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64:
            sign = -1 if dtype.is_signed else 1
            large = min(torch.iinfo(dtype).max, 2**60) - 1
            tensor = torch.tensor([large + rank, sign * rank], dtype=dtype)
            dist.all_reduce(tensor, ReduceOp.AVG)
            assert tensor.tolist() == [large, 0], dtype


def test_an_average_of_integers_rounds_towards_zero():
    ranks.run(integer_averages, 2)


def callbacks_and_barriers(rank, size):
    with ranks.world(rank, size):
        go, first, second = ranks.directory() / "go", torch.ones(1), torch.ones(1)
        if rank == 1:
            ranks.wait_until(go.exists)
        work, seen = dist.all_reduce(first, async_op=True), []
        later = dist.all_reduce(second, async_op=True).get_future()
        barrier = dist.barrier(async_op=True)
        if rank == 0:
            work.get_future().then(lambda _: seen.append(later.wait()[0].item()))
            assert not barrier.is_completed()
        go.touch()
        barrier.wait()
        assert (first.item(), second.item()) == (size, size)
        work.wait()
        assert work.get_future().value()[0] is first and seen == [size] * (rank == 0)

        if rank == 0:
            assert dist.recv(first) == 1
        else:
            dist.send(first, 0)


def test_a_callback_can_wait_for_a_later_call_and_a_barrier_can_be_asynchronous():
    ranks.run(callbacks_and_barriers, 2)


def different_lengths(rank, size):
    chunk = (1 << 20) - 1024
    with ranks.world(rank, size):
        for lengths in (chunk, 2 * chunk), (chunk, 0), (1, 2):
            group = dist.new_group()
            dist.all_reduce(tensor := torch.ones(chunk), group=group)
            assert tensor.eq(size).all()
            with pytest.raises(swml.MismatchError):
                dist.all_reduce(torch.ones(lengths[rank]), group=group)
            dist.barrier()


def test_calls_of_different_lengths_never_meet():
    ranks.run(different_lengths, 2)


def flushing_on_rank_0(rank, size):
    torch.set_flush_denormal(rank == 0)
    with ranks.world(rank, size):
        for is_async in False, True:
            least = torch.ones(100, dtype=torch.int32)
            work = dist.all_reduce(least.view(torch.float32), async_op=is_async)
            if is_async:
                work.wait()
            assert least.unique().tolist() == [size]
        assert bool(least.view(torch.float32)[0] * 1 == 0) == (rank == 0), "the mode is kept"


def test_a_ranks_floating_point_mode_changes_no_sum():
    ranks.run(flushing_on_rank_0, 3)
