"""Puts swml in front of the back ends of a group that PyTorch has made for Gloo or NCCL.

The group keeps its name and kind. Ours must never pass for Gloo, since DDP would cast it to that.
"""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from swml.torch import _backend


def wrap(
    group: dist.ProcessGroup, devices: list[torch.device], store: dist.Store, hosts: list[str]
) -> dist.ProcessGroup:
    """Returns the carrier of a back end for those devices. `store` must have no keys yet."""
    backends = _backend.plain_backends(group, devices)
    inner = _backend.group_of(backends, store, group.group_name, group.bound_device_id)
    return _backend.wrap(inner, is_adopted=True, hosts=hosts)


def install(
    carrier: dist.ProcessGroup,
    group: dist.ProcessGroup,
    devices: list[torch.device],
    store: dist.Store,
) -> None:
    """From now on, the group's calls on those devices reach the carrier's back end."""
    ours, name = _backend.registered_backend(carrier, _backend.CPU), group.group_name
    if hasattr(checked := group._get_backend(devices[0]), "wrapped_pg"):
        timeout = checked.wrapped_pg.options._timeout
        ours = c10d._create_process_group_wrapper(
            ours, name, store, group.rank(), group.size(), timeout
        )
    for device in devices:
        group._register_backend(device, _backend.Type.CUSTOM, ours)
    group._set_group_name(name)
