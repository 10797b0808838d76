"""What a program can ask of a group beyond torch.distributed: DDP hooks, bf16, and counters."""

# DDP compares a hook's annotations with the real types, so they must not be postponed here.
import torch
import torch.distributed as dist

from swml.torch._group import Group, GroupStatistics


def statistics(group: dist.ProcessGroup | None = None) -> GroupStatistics:
    """Returns this rank's counters for `group`, its job's split, and what went to Gloo."""
    return _ours(group).statistics()


def all_reduce_bf16(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """As `dist.all_reduce`, but float32 travels as bfloat16, to which inputs and results round."""
    work = _all_reduce(tensor, op, _ours(group), async_op, bf16_on_wire=True)
    if async_op:
        return work
    work.wait()
    return None


def allreduce_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages gradients over `group`, whose back end is swml."""
    return _average(_ours(group), bucket.buffer(), bf16_on_wire=False)


def bf16_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """As `allreduce_hook`, but float32 gradients travel as bfloat16."""
    return _average(_ours(group), bucket.buffer(), bf16_on_wire=True)


def _average(
    group: Group, gradients: torch.Tensor, bf16_on_wire: bool
) -> torch.futures.Future[torch.Tensor]:
    op = dist.ReduceOp.AVG
    if gradients.is_sparse:
        # These go to Gloo, which can only add them.
        gradients, op = gradients.div_(group.size()), dist.ReduceOp.SUM
    work = _all_reduce(gradients, op, group, True, bf16_on_wire)
    return work.get_future().then(lambda future: future.value()[0])


def _all_reduce(
    tensor: torch.Tensor,
    op: dist.ReduceOp.RedOpType,
    group: Group,
    async_op: bool,
    bf16_on_wire: bool,
) -> dist.Work:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(op)
    options.asyncOp = async_op
    return group.allreduce([tensor], options, bf16_on_wire=bf16_on_wire)


def _ours(group: dist.ProcessGroup | None) -> Group:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise ValueError(
            'this needs a group whose back end is swml: pass dist.new_group(backend="swml")'
        )
    return group
