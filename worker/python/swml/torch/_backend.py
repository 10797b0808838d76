"""Loads the C++ back end of `csrc`, wraps back ends in it, and finds it in a group."""

import ctypes
import functools
import os
import resource
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from swml._closing import close_at_exit
from swml.torch import _build, _rails
from swml.torch._network import address_for

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
Type = dist.ProcessGroup.BackendType
ops: Any = torch.ops.swml
# PyTorch's own, which `_patches` replaces.
registered_backend = dist.ProcessGroup._get_backend


@functools.cache
def load() -> ctypes.CDLL:
    """Compiles the back end first, if that has not been done."""
    library = ctypes.CDLL(str(_build.library()))
    # A job has a socket for each share, so many groups would pass the usual soft limit.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    libswml = find_spec("swml._libswml")
    assert libswml is not None
    ops.load(libswml.origin)
    return library


def group_of(
    backends: Mapping[torch.device, Backend],
    store: dist.Store,
    name: str,
    bound_device: torch.device | None = None,
) -> dist.ProcessGroup:
    """Returns a plain group of those Gloo and NCCL back ends, which PyTorch does not know of."""
    first = next(iter(backends.values()))
    group = dist.ProcessGroup(store, first.rank(), first.size())
    group.bound_device_id = bound_device
    for device, backend in sorted(backends.items(), key=lambda it: it[0] == CUDA):
        kind = Type.GLOO if backend.name() == "gloo" else Type.NCCL
        own_device = getattr(backend, "bound_device_id", None)
        group._register_backend(device, kind, backend)
        # Registering gives it the group's device, and without one NCCL would forget LOCAL_RANK.
        if bound_device is None and own_device is not None:
            backend.bound_device_id = own_device  # type: ignore[attr-defined]
        group._set_default_backend(kind)
    group._set_group_name(name)  # type: ignore[arg-type]
    return group


def wrap(inner: dist.ProcessGroup, is_adopted: bool, hosts: list[str]) -> dist.ProcessGroup:
    """Returns a group that carries a new back end of ours, which wraps those of `inner`.

    An adopted back end goes into a group that PyTorch has made for the wrapped ones. `hosts`
    names the host of each rank.
    """
    names = {registered_backend(inner, device).name() for device in inner._device_types}
    # Tools look for the name that the program knows.
    title = f"{inner.name()}:{{}} (swml)" if is_adopted else "swml:{}"
    titles = [title.format(it) for it in ("all_reduce", "reduce_scatter", "all_gather")]
    ip = address_for(frozenset(names)) if inner.rank() == 0 else ""
    speaks = (dist.get_rank() if dist.is_initialized() else inner.rank()) == 0
    _close_at_exit(os.getpid(), speaks)
    is_one_host = len(set(hosts)) == 1
    boxed = ops.wrap(inner.boxed(), titles, ip, is_adopted, spans_hosts(is_one_host), speaks)
    if names != {"gloo"} and not is_one_host:
        host = _rails.host_group(inner, hosts)
        leads_rail = inner.rank() < host.size()
        ops.add_rail(boxed, host.boxed(), address_for(frozenset(names)) if leads_rail else "")
    return dist.ProcessGroup.unbox(boxed)


def spans_hosts(is_one_host: bool) -> bool:
    """Whether sums cross a network. Within a host NCCL has faster ways than host memory."""
    return not (is_one_host and ops.embeds())


def join(carrier: dist.ProcessGroup) -> None:
    """Joins now, and not at the first call."""
    try:
        ops.join(carrier.boxed())
    except BaseException:
        carrier.abort()
        raise


def _without_checks(backend: Backend) -> Backend:
    """Returns what is inside the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    return getattr(backend, "wrapped_pg", backend)


def plain_backends(
    group: dist.ProcessGroup, devices: Iterable[torch.device]
) -> dict[torch.device, Backend]:
    """Returns the group's Gloo or NCCL back end for each device, with nothing around it."""
    return {device: _without_checks(group._get_backend(device)) for device in devices}


def inner_group(ours: torch.ScriptObject) -> dist.ProcessGroup:
    """Returns the `inner` that `wrap` was given."""
    return dist.ProcessGroup.unbox(ops.inner(ours))


def find(group: dist.ProcessGroup, device: torch.device) -> torch.ScriptObject | None:
    """Returns the group's back end for `device` as the operators take it, if that is ours."""
    backend = _without_checks(registered_backend(group, device))
    # Python has no class for ours, unlike for those of PyTorch.
    if type(backend) is not Backend:
        return None
    carrier = dist.ProcessGroup(group.rank(), group.size())  # type: ignore[call-arg, arg-type]
    carrier.bound_device_id = group.bound_device_id
    carrier._register_backend(CPU, Type.CUSTOM, backend)
    boxed: torch.ScriptObject = carrier.boxed()
    return boxed if ops.is_ours(boxed) else None


def required(group: dist.ProcessGroup | None) -> torch.ScriptObject:
    """As `find`, for any device of `group` or the default group."""
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        for device in group._device_types:
            if (ours := find(group, device)) is not None:
                return ours
    raise ValueError(
        'this needs a group whose back end is swml: pass dist.new_group(backend="swml")'
    )


@functools.cache
def _close_at_exit(_process: int, reports: bool) -> None:
    close_at_exit(functools.partial(ops.close_all, reports))
