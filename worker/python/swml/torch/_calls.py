"""The calls that torch.distributed lacks: bf16 on the wire, and DDP's hooks."""

# DDP compares a hook's annotations with the real types, so they must not be postponed here.
import torch
import torch.distributed as dist

from swml.torch import _backend


def all_reduce_bf16(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """As `dist.all_reduce`, but float32 travels as bfloat16, to which inputs and results round."""
    return _all_reduce(tensor, op, group, async_op, bf16_on_wire=True)


def allreduce_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages gradients over `group`, whose back end is swml."""
    return _average(group, bucket.buffer(), bf16_on_wire=False)


def bf16_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As `allreduce_hook`, but float32 gradients travel as bfloat16."""
    return _average(group, bucket.buffer(), bf16_on_wire=True)


def _average(
    group: dist.ProcessGroup | None, gradients: torch.Tensor, bf16_on_wire: bool
) -> torch.futures.Future[torch.Tensor]:
    op = dist.ReduceOp.AVG
    if gradients.is_sparse:
        # These go to Gloo, which can only add them.
        gradients, op = gradients.div_(dist.get_world_size(group)), dist.ReduceOp.SUM
    work = _all_reduce(gradients, op, group, True, bf16_on_wire)
    assert work is not None
    return work.get_future().then(lambda future: future.value()[0])


def _all_reduce(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType,
    group: dist.ProcessGroup | None,
    async_op: bool,
    bf16_on_wire: bool,
) -> dist.Work | None:
    _backend.required(group)
    send_bf16 = _backend.load().swml_torch_set_wire
    try:
        send_bf16(bf16_on_wire)
        work: dist.Work | None = dist.all_reduce(tensor, op, group, async_op)
    finally:
        send_bf16(False)
    return work
