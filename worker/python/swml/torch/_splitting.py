"""Splits a group that has our back end: the wrapped ones as PyTorch would, and then adopts them."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from swml.torch import _adoption, _backend
from swml.torch._backend import CPU
from swml.torch._meeting import Meeting


def split_group(
    original: Callable[..., Any],
    group: dist.ProcessGroup,
    ranks: list[int],
    *args: Any,
    **kwargs: Any,
) -> dist.ProcessGroup | None:
    ours = [it for it in group._device_types if _backend.find(group, it) is not None]
    if not ours:
        return original(group, ranks, *args, **kwargs)  # type: ignore[no-any-return]
    backends = _backend.plain_backends(group, group._device_types)
    # Older versions would split Gloo once for each device, under the same keys, and often hang.
    twins = [it for it in backends if it != CPU and backends[it] is backends.get(CPU)]
    twins = [] if kwargs.get("device_types") else twins
    backends = {device: it for device, it in backends.items() if device not in twins}

    # They may also give each member another name for the part, so that cannot prefix its keys.
    store = _store_for(group, ranks)
    name = kwargs.get("group_name")
    if name is not None and CPU in backends:
        kwargs["group_name"] = f"{group.group_desc}:split:{sorted(ranks)}"
    plain = _backend.group_of(backends, store, group.group_name, group.bound_device_id)
    part: dist.ProcessGroup | None = original(plain, ranks, *args, **kwargs)
    if part is None:
        return None
    for device in twins:
        part._register_backend(device, _backend.Type.GLOO, part._get_backend(CPU))
    part._set_group_name(name or part.group_name)

    if devices := [it for it in ours if it in part._device_types]:
        part.bound_device_id = group.bound_device_id
        timeout = part._get_backend(devices[0]).options._timeout
        meeting = Meeting(store, part.rank(), part.size(), timeout)
        carrier = _adoption.wrap(part, devices, meeting.store, meeting.hosts())
        _adoption.install(carrier, part, devices, meeting.store)
    return part


def _store_for(group: dist.ProcessGroup, ranks: list[int]) -> dist.Store:
    """Returns a store that has no keys yet, and is the same for all of those ranks."""
    inner = _backend.inner_group(_backend.required(group))
    store = dist.PrefixStore(f"split/{sorted(ranks)}", inner.get_group_store())
    return dist.PrefixStore(str(store.add(f"splits/{group.rank()}", 1)), store)
