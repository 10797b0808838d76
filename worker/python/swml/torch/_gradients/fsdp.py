"""The gradients of FSDP's two versions, and of their hybrid forms.

FSDP2's `set_custom_reduce_scatter` would not do, as it misses the allreduce between replicas.
"""

import functools
import weakref
from typing import Any, Literal

import torch.distributed as dist
from torch import nn

from swml.torch import _backend
from swml.torch._gradients import calls, option
from swml.torch._wire import Wire

_chosen: weakref.WeakKeyDictionary[nn.Module, Wire] = weakref.WeakKeyDictionary()


def set_fsdp_wire(model: nn.Module, wire: Literal["bf16", "mxfp8"] | None) -> None:
    """From now on, the gradients of every `fully_shard` module in `model` travel on `wire`.

    None makes them exact. All ranks must make the same choice.
    """
    # Importing FSDP takes a while, and most programs do without it.
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    chosen = Wire.named(wire)
    sharded = [it for it in model.modules() if isinstance(it, FSDPModule)]
    if not sharded:
        raise ValueError("this needs a model that FSDP2 has sharded: call fully_shard first")
    meshes = {it.device_mesh for it in model.parameters() if isinstance(it, DTensor)}
    groups = [group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1]
    if chosen is not Wire.EXACT and groups and not any(map(_has_swml, groups)):
        raise ValueError(
            'this needs a mesh whose back end is swml: call dist.init_process_group("swml"), or '
            "use `swml run --no-nccl`"
        )
    patch_second()
    _chosen.update({module: chosen for root in sharded for module in root.modules()})


def patch_first() -> None:
    from torch.distributed.fsdp import _runtime_utils

    calls.intercept(_runtime_utils)
    calls.mark(_runtime_utils, "_reduce_grad")
    calls.mark(_runtime_utils, "_reduce_grad_no_shard")


@functools.cache
def patch_second() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    calls.intercept(_fsdp_collectives)
    calls.mark(_fsdp_param_group, "foreach_reduce", _wire_of)


def _has_swml(group: dist.ProcessGroup) -> bool:
    return any(_backend.find(group, device) is not None for device in group._device_types)


def _wire_of(parameters: list[Any]) -> Wire:
    """Parameters that travel together take the most exact of their wires."""
    wires = (_chosen.get(it._module_info.module, option.wire()) for it in parameters)
    return min(wires, default=Wire.EXACT)
