"""The calls that torch.distributed lacks: allreduce on a lossy wire, and DDP's hooks."""

# DDP compares a hook's annotations with the real types, so they must not be postponed here.
import torch
import torch.distributed as dist

from swml.torch import _backend
from swml.torch._wire import Wire, using


def all_reduce_bf16(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """As `dist.all_reduce`, but float32 travels as bfloat16, to which inputs and results round."""
    return _all_reduce(tensor, op, group, async_op, Wire.BF16)


def all_reduce_mxfp8(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """As `dist.all_reduce` with SUM or AVG, but float32 and bfloat16 travel as MXFP8."""
    if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise ValueError("MXFP8 is for SUM and AVG only: use dist.all_reduce for other operators")
    return _all_reduce(tensor, op, group, async_op, Wire.MXFP8)


def allreduce_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages gradients over `group`, whose back end is swml."""
    return _average(group, bucket.buffer(), Wire.EXACT)


def bf16_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As `allreduce_hook`, but float32 gradients travel as bfloat16."""
    return _average(group, bucket.buffer(), Wire.BF16)


def mxfp8_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As `allreduce_hook`, but float32 and bfloat16 gradients travel as MXFP8."""
    return _average(group, bucket.buffer(), Wire.MXFP8)


def _average(
    group: dist.ProcessGroup | None, gradients: torch.Tensor, wire: Wire
) -> torch.futures.Future[torch.Tensor]:
    op = dist.ReduceOp.AVG
    if gradients.is_sparse:
        # These go to Gloo, which can only add them.
        gradients, op = gradients.div_(dist.get_world_size(group)), dist.ReduceOp.SUM
    work = _all_reduce(gradients, op, group, True, wire)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _all_reduce(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType,
    group: dist.ProcessGroup | None,
    async_op: bool,
    wire: Wire,
) -> dist.Work | None:
    _backend.required(group)
    with using(wire):
        work: dist.Work | None = dist.all_reduce(tensor, op, group, async_op)
    return work
