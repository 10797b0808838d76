"""The back end of a group that the program has asked for by the name "swml"."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.distributed import distributed_c10d as c10d

from swml.torch import _backend, _patches
from swml.torch._backend import CPU, CUDA
from swml.torch._meeting import Meeting


def create_backend(options: Any, nccl_options: Any = None) -> Backend:
    """PyTorch calls it once for each such group, and uses the result for all devices named."""
    # The options do not say which devices those are, so this reads PyTorch's own variables.
    caller = sys._getframe(1).f_locals
    has_cuda = caller["backend_config"].get_device_backend_map().get("cuda") == "swml"
    device, parent = caller["device_id"], caller["split_from"]

    _backend.load()
    _patches.install()
    meeting = Meeting(options.store, options.group_rank, options.group_size, options.timeout)
    options.store = dist.PrefixStore("gloo", meeting.store)
    backends = dict.fromkeys([CPU, CUDA], _gloo(options))
    if has_cuda and dist.is_nccl_available() and torch.cuda.device_count() > 0:
        options.store = dist.PrefixStore("nccl", meeting.store)
        backends[CUDA] = _nccl(options, nccl_options, device, parent)
    # This also keeps a rank from destroying the group while another still connects to it.
    hosts = meeting.hosts()
    inner = _backend.group_of(backends, meeting.store, options.group_id, device)
    carrier = _backend.wrap(inner, is_adopted=False, hosts=hosts)
    # The default group joins now, so that a wrong controller is reported at once. The others join
    # at their first call through swml, since many never make one.
    if not options.global_ranks_in_group:
        _backend.join(carrier)
    return _backend.registered_backend(carrier, CPU)


def _gloo(options: Any) -> Backend:
    rank, size = options.group_rank, options.group_size
    gloo = dist.ProcessGroupGloo(options.store, rank, size, options.timeout)
    gloo.options.global_ranks_in_group = options.global_ranks_in_group
    gloo.options.group_name = options.group_id
    return gloo


def _nccl(options: Any, chosen: Any, device: torch.device | None, parent: Any) -> Any:
    its = dist.ProcessGroupNCCL.Options() if chosen is None else chosen
    its._timeout = options.timeout
    # A program that names no GPU may use none, and several of its ranks may then share one.
    if device is None and hasattr(its, "lazy_init"):
        # PyTorch picks a device by LOCAL_RANK, to which it would also bind the group.
        its.lazy_init, options.process_group = True, None
    # From 2.14 on, PyTorch makes its own back ends as it makes ours, once they have been named.
    dist.BackendConfig(dist.Backend("nccl"))
    if plugin := dist.Backend._plugins.get("NCCL"):
        return plugin.creator_fn(options, its)
    its.global_ranks_in_group, its.group_name = options.global_ranks_in_group, options.group_id
    # The ranks outside this group take part in a split, and expect its members to do so.
    if parent is not None:
        its.split_from = parent
        its.split_color = c10d._process_group_color(options.global_ranks_in_group)
    return dist.ProcessGroupNCCL(options.store, options.group_rank, options.group_size, its)
