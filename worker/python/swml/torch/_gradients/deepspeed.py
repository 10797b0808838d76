"""DeepSpeed's gradients, without ZeRO and in each of its stages."""

from collections.abc import Callable
from importlib import import_module

import torch
import torch.distributed as dist
from torch.nn import functional

from swml.torch import _patches
from swml.torch._gradients import calls

_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
# These methods reduce gradients. Others of their classes reduce norms and signs of overflow.
_METHODS = {
    ("engine", "DeepSpeedEngine"): ["allreduce_bucket"],
    ("zero.stage_1_and_2", "DeepSpeedZeroOptimizer"): [
        "allreduce_bucket",
        "gradient_reduction_w_predivide",
    ],
    ("zero.stage3", _STAGE_3): [
        f"_{_STAGE_3}__avg_scatter_contiguous_grads",
        f"_{_STAGE_3}__avg_scatter_grads",
    ],
}


def patch() -> None:
    for (module_name, class_name), methods in _METHODS.items():
        module = import_module(f"deepspeed.runtime.{module_name}")
        calls.intercept(module)
        for method in methods:
            calls.mark(getattr(module, class_name, None), method)
    stage_3 = import_module("deepspeed.runtime.zero.stage3")
    if hasattr(stage_3, "reduce_scatter_coalesced"):
        calls.intercept(import_module("deepspeed.runtime.comm.coalesced_collectives"))
        _patches.replace(stage_3, "reduce_scatter_coalesced", _reduce_scatter_with_zeros)


def _reduce_scatter_with_zeros(
    original: Callable[..., list[torch.Tensor]],
    tensors: list[torch.Tensor],
    group: dist.ProcessGroup | None = None,
) -> list[torch.Tensor]:
    """DeepSpeed pads with memory that it has not set, which in MXFP8 would spoil its neighbours."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        missing = -tensor.numel() % size
        return functional.pad(tensor.view(-1), (0, missing)) if missing else tensor

    parts = original([padded(it) for it in tensors], group)
    return [
        part[: max(whole.numel() - rank * part.numel(), 0)]
        for part, whole in zip(parts, tensors, strict=True)
    ]
