"""Which tensors swml can reduce, and which memory they take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

if TYPE_CHECKING:
    from swml._native import Memory

_TYPES = {
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Awaits a functional collective's result, which other ranks may hold as a plain tensor."""
    while isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def can_reduce(tensors: list[torch.Tensor], op: str) -> bool:
    """All ranks must get one answer, so this looks at neither strides nor addresses."""
    if not tensors:
        return False
    dtype, device = tensors[0].dtype, tensors[0].device
    return (
        dtype in _TYPES
        and (op != "avg" or dtype.is_floating_point)
        and all(_has_memory(it) and it.dtype == dtype and it.device == device for it in tensors)
    )


def _has_memory(tensor: torch.Tensor) -> bool:
    """A subclass that does its own dispatch, such as DTensor, may only wrap other tensors."""
    return (
        tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_flat(tensors: list[torch.Tensor]) -> bool:
    """Whether the values lie in memory as one aligned array, in their logical order."""
    first = tensors[0]
    return (
        len(tensors) == 1
        and first.is_contiguous()
        and not first.is_neg()
        and first.data_ptr() % first.element_size() == 0
    )


def memory_of(flat: torch.Tensor) -> Memory:
    # The alias keeps the storage even if the program gives the tensor another.
    return flat.data, flat.data_ptr(), flat.numel(), _TYPES[flat.dtype]


def spans_of(tensors: Iterable[torch.Tensor]) -> list[range]:
    """Returns the addresses from each tensor's first value to its last."""
    spans = []
    for tensor in tensors:
        if _has_memory(tensor) and tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            extent = 1 + sum((size - 1) * stride for size, stride in steps)
            start = tensor.data_ptr()
            spans.append(range(start, start + extent * tensor.element_size()))
    return spans


def any_overlap(first: list[range], second: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in first for b in second)


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield unwrapped(value)
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def size_in_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        return tensor._values().nbytes + tensor._indices().nbytes
    return tensor.numel() * tensor.element_size()
