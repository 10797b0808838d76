"""A graph that PyTorch records either has the allreduce, or is refused."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.fx.experimental.proxy_tensor import make_fx

import ranks


class InPlace(torch.nn.Module):
    def forward(self, values):
        values = values.clone()
        dist.all_reduce(values)
        return values


def coalesced(values):
    dist.group.WORLD.allreduce_coalesced([values]).wait()
    return values


def as_bf16(values):
    import swml.torch

    swml.torch.all_reduce_bf16(values)
    return values


def out_of_place(values):
    return functional.wait_tensor(functional.all_reduce(values, "sum", dist.group.WORLD))


def traced(rank, size):
    with ranks.world(rank, size):
        for function in InPlace(), coalesced, as_bf16:
            with pytest.raises(RuntimeError, match="Tried to trace"):
                torch.jit.trace(function, torch.ones(2))
            graph = make_fx(function)(torch.ones(2))
            assert "c10d.allreduce" in graph.code
        assert InPlace()(torch.ones(2)).tolist() == [size] * 2


def test_a_tracer_sees_the_call():
    ranks.run(traced, 2)


def recorded(rank, size):
    with ranks.world(rank, size):
        import swml.torch

        example = torch.ones(2)
        for graph in (
            make_fx(out_of_place)(example),
            make_fx(out_of_place, pre_dispatch=True)(example),
            torch.export.export(InPlace(), (example,), strict=False).module(),
            torch.export.export(InPlace(), (example,), strict=True).module(),
            torch.compile(InPlace(), backend="aot_eager", fullgraph=True),
        ):
            before = swml.torch.statistics().swml_calls
            assert graph(torch.full((2,), 5.0)).tolist() == [5 * size] * 2
            assert swml.torch.statistics().swml_calls == before + 1


def test_compiled_and_exported_graphs_make_the_call():
    ranks.run(recorded, 2)
