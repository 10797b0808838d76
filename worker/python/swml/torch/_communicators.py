"""Gives a group that spans all hosts a communicator of its own, where PyTorch would split one.

Before 2.31, NCCL gives no CollNet to a split that has as many nodes as its parent. A split is a
call of all ranks, and so they can meet in its place. It forgives ranks that differ in the group's
name or members, as a new communicator does not, so such ranks still split.
"""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from swml.torch import _backend
from swml.torch._meeting import Meeting


class Communicators:
    """It lasts as long as a default group, and holds no store, which would outlive that."""

    def __init__(self, launch: str, hosts: list[str]) -> None:
        self._launch, self._hosts, self._meetings = launch, hosts, 0
        self._groups_by_name = Counter[str]()

    @contextmanager
    def for_group(self, call: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Takes the arguments of `_new_process_group_helper`, and yields those to call it with."""
        name, ranks = call["group_name"], call["global_ranks_in_group"]
        options: Any = call.get("backend_options")
        original = c10d._get_split_source

        def get_split_source(*args: Any, **kwargs: Any) -> Any:
            parent = original(*args, **kwargs)
            if parent is None or not self._avoids_split([ranks], name):
                return parent
            # An earlier split leaves its parent in the options, which may be used again.
            if hasattr(options, "split_from"):
                options.split_from = None
            return None

        # A destroyed group of the same name has left its communicator's id in the store.
        self._groups_by_name[name] += 1
        prefix = f"{self._launch}/own/{self._groups_by_name[name]}"
        c10d._get_split_source = get_split_source
        try:
            yield call | {"store": dist.PrefixStore(prefix, call["store"])}
        finally:
            c10d._get_split_source = original

    def for_mesh(self, split: Callable[..., Any], **call: Any) -> Any:
        """Stands in for the `split_group` of a device mesh, which splits the default group."""
        parts, world = call["split_ranks"], c10d._get_default_group()
        has_nccl = call["parent_pg"] is world and "cuda:nccl" in dist.get_backend_config()
        avoids_split = has_nccl and self._avoids_split(parts, c10d._world.group_count)
        # Versions differ in whether a split keeps the order of its ranks.
        if not avoids_split or any(it != sorted(it) for it in parts):
            return split(**call)
        timeout = call.get("timeout") or c10d._get_default_timeout(dist.get_backend())
        (nccl,) = _backend.plain_backends(world, [_backend.CUDA]).values()
        own: Any = dist.GroupMember.NON_GROUP_MEMBER
        for ranks in parts:
            # A split inherits its parent's options.
            options = copy.copy(call["pg_options"] or nccl.options)
            options._timeout = timeout
            group = dist.new_group(ranks, timeout, None, options, group_desc=call["group_desc"])
            own = group if world.rank() in ranks else own
        return own

    def _avoids_split(self, parts: list[list[int]], name: object) -> bool:
        """All ranks ask, and get the same answer."""
        self._meetings += 1
        prefix = f"{self._launch}/split/{self._meetings}"
        store = dist.PrefixStore(prefix, c10d._get_default_store())
        # A split would wait for the other ranks without end too.
        meeting = Meeting(store, dist.get_rank(), len(self._hosts), timedelta.max)
        calls = meeting.gather(hashlib.sha256(repr((parts, name)).encode()).hexdigest()[:16])
        spans_all = any({self._hosts[it] for it in ranks} == set(self._hosts) for ranks in parts)
        return len(set(calls)) == 1 and spans_all
