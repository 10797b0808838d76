"""NCCL's back end for the ranks of one host, beside which `csrc/rail.h` works between hosts."""

import itertools

import torch
import torch.distributed as dist


def host_group(group: dist.ProcessGroup, hosts: list[str]) -> dist.ProcessGroup:
    """Returns a group of this host's ranks, whose communicator is made at its first call.

    It has only this rank, and no back end, unless the ranks go host by host in equal numbers.
    """
    runs = [len(list(ranks)) for _, ranks in itertools.groupby(hosts)]
    size = runs[0] if len(set(runs)) == 1 and len(runs) == len(set(hosts)) else 1
    number, rank = divmod(group.rank(), size)
    store = dist.PrefixStore(f"host/{number}", group.get_group_store())
    host = dist.ProcessGroup(store, rank, size)
    if size > 1:
        cuda = torch.device("cuda")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = group._get_backend(cuda).options._timeout
        options.group_name = f"{group.group_name}:host:{number}"  # type: ignore[assignment]
        nccl = dist.ProcessGroupNCCL(store, rank, size, options)
        host._register_backend(cuda, dist.ProcessGroup.BackendType.NCCL, nccl)
    return host
