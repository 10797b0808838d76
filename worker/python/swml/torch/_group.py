"""The process group: it gives each allreduce that swml can do to its job, and the rest to Gloo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from swml._closing import close_with
from swml._statistics import Statistics, read
from swml.torch._gloo import Gloo, attach
from swml.torch._job import Job
from swml.torch._meeting import agree_on_prefix
from swml.torch._tensors import can_reduce, spans_of, tensors_in
from swml.torch._tracing import refuse_if_traced

_OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
}
# Gloo's collectives, under the names that they have had in any version of PyTorch.
_GLOO_METHODS = (
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("broadcast", "reduce", "gather", "gather_single", "scatter"),
    *("send", "recv", "recv_anysource"),
)


@dataclass(frozen=True)
class GroupStatistics(Statistics):
    """One rank's totals for one group. Bytes are those of the tensors that calls were given."""

    job: str = ""
    swml_calls: int = 0
    swml_bytes: int = 0
    gloo_calls: int = 0
    gloo_bytes: int = 0


class Group(dist.ProcessGroup):
    """PyTorch makes one for each group whose back end is `swml`."""

    def __init__(self, options: Any, _backend_options: object = None) -> None:
        rank, size, timeout = options.group_rank, options.group_size, options.timeout
        super().__init__(rank, size)  # type: ignore[call-arg]
        prefix = agree_on_prefix(options.store, rank, size, timeout)
        self._store = dist.PrefixStore(prefix, options.store)
        self._gloo = Gloo(self._store, rank, size, timeout)
        # Whatever this class does not override then reaches Gloo by itself.
        attach(self, self._gloo.backend)
        self._job = Job(self._gloo, timeout)
        close_with(self, self._job.close)
        # The default group joins now, so that a wrong controller is reported at once. The others
        # join at their first allreduce, since many never make one.
        if not options.global_ranks_in_group:
            self._job.join_now()

    def allreduce(  # type: ignore[override]
        self, tensors: Any, *args: Any, bf16_on_wire: bool = False, **kwargs: Any
    ) -> dist.Work:
        tensors = list(tensors_in([tensors]))
        refuse_if_traced(tensors)
        options = _allreduce_options(*args, **kwargs)
        op = _OPS.get(options.reduceOp.op)
        # Several tensors here are several addends from this rank, which only Gloo does.
        if op is None or len(tensors) != 1 or not can_reduce(tensors, op):
            return self._to_gloo("allreduce", tensors, options)
        bf16_on_wire = bf16_on_wire and tensors[0].dtype == torch.float32
        return self._job.allreduce(tensors, op, bf16_on_wire, options.asyncOp)

    def allreduce_coalesced(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:
        tensors = list(tensors_in(tensors))
        refuse_if_traced(tensors)
        options: Any = dist.AllreduceCoalescedOptions() if opts is None else opts
        op = _OPS.get(options.reduceOp.op)
        if op is None or not can_reduce(tensors, op):
            return self._to_gloo("allreduce_coalesced", tensors, options)
        return self._job.allreduce(tensors, op, False, options.asyncOp)

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        # Gloo's barrier waits for all earlier calls, and programs rely on that.
        self._job.wait_for_calls()
        return self._to_gloo("barrier", *args, **kwargs)

    def split_group(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        # PyTorch's own would crash, as it takes this group for one that it has made itself.
        raise RuntimeError("a group of swml's cannot be split: use dist.new_group")

    def abort(self) -> None:
        self._job.cancel()
        self._gloo.group.abort()

    def shutdown(self) -> None:
        self._job.close()
        self._gloo.group.shutdown()

    def statistics(self) -> GroupStatistics:
        job, gloo = self._job, self._gloo
        return GroupStatistics(
            **vars(read(job.worker)),
            job=job.worker.job(),
            swml_calls=job.calls,
            swml_bytes=job.bytes,
            gloo_calls=gloo.calls,
            gloo_bytes=gloo.bytes,
        )

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "swml"

    def _to_gloo(self, method: str, *args: Any, **kwargs: Any) -> dist.Work:
        tensors = list(tensors_in([*args, *kwargs.values()]))
        spans = spans_of(tensors)
        self._job.wait_for_calls(spans)
        return self._gloo.call(method, args, kwargs, tensors, spans)


def _allreduce_options(opts: Any = None, op: Any = None, timeout: timedelta | None = None) -> Any:
    """Reads each of the forms that ProcessGroup.allreduce has."""
    if isinstance(opts, dist.AllreduceOptions):
        return opts
    options = dist.AllreduceOptions()
    if isinstance(op, timedelta):
        op, timeout = None, op
    options.reduceOp = next(it for it in (opts, op, options.reduceOp) if it is not None)
    if timeout is not None:
        options.timeout = timeout
    return options


def _forward(method: str) -> Callable[..., dist.Work]:
    return lambda self, *args, **kwargs: self._to_gloo(method, *args, **kwargs)


for _method in _GLOO_METHODS:
    if hasattr(dist.ProcessGroup, _method):
        setattr(Group, _method, _forward(_method))
