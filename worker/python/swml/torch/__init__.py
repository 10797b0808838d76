"""The `swml` back end of torch.distributed. Importing this module registers it.

PyTorch 2.14 and later import it themselves at `init_process_group("swml")`.
"""

import torch.distributed as dist

from swml.torch._calls import (
    all_reduce_bf16,
    all_reduce_mxfp8,
    allreduce_hook,
    bf16_hook,
    mxfp8_hook,
)
from swml.torch._gradients.fsdp import set_fsdp_wire
from swml.torch._named import create_backend
from swml.torch._statistics import GroupStatistics, statistics

__all__ = [
    "GroupStatistics",
    "all_reduce_bf16",
    "all_reduce_mxfp8",
    "allreduce_hook",
    "bf16_hook",
    "mxfp8_hook",
    "set_fsdp_wire",
    "statistics",
]


def register() -> None:
    """The entry point by which PyTorch finds the back end."""
    if "swml" not in dist.Backend.backend_list:
        devices = ["cpu", "cuda"]
        dist.Backend.register_backend("swml", create_backend, extended_api=True, devices=devices)


register()
