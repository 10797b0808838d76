"""What `swml run` does with each new group. If swml cannot start, the run goes on without it.

With `--wire` that is an error instead.
"""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from swml import Error, StalledError
from swml.torch import _adoption, _backend, _gradients, _log, _patches, _plugin
from swml.torch._communicators import Communicators
from swml.torch._gradients import option
from swml.torch._meeting import Meeting
from swml.torch._plugin import Way

# Ranks without swml never come, and wait in their first call for as long as this.
_ARRIVAL_TIMEOUT = timedelta(minutes=2)
# One host may have the back end in its cache while another compiles it.
_START_TIMEOUT = timedelta(minutes=30)
_ONE_HOST = "all ranks are on one host, so their sums stay with NCCL"


@dataclass
class _Launch:
    """What the default group's ranks have learnt, so that later groups need not meet."""

    name: str
    hosts: list[str]
    way: Way
    # If NCCL is left alone, the back end starts with the first group of Gloo's, which may have only
    # some ranks. Groups must meet until it has started on all ranks at once.
    has_started: bool = False
    has_failed: bool = False
    communicators: Communicators | None = None
    # A group can get the name of one that has been destroyed.
    groups_by_name: Counter[str] = field(default_factory=Counter)


_launch: _Launch | None = None


def new_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `create`, which is PyTorch's `_new_process_group_helper`."""
    call = dict(inspect.signature(create).bind(*args, **kwargs).arguments)
    if not dist.is_initialized():
        return _new_default(create, call)
    # A group that lists no ranks joins this launch to another, which may not have swml.
    if _launch is None or not (ranks := call["global_ranks_in_group"]):
        return create(**call)
    if _launch.communicators and _has_nccl(call):
        with _launch.communicators.for_group(call) as call:
            group, store = made = create(**call)
    else:
        group, store = made = create(**call)
    devices = [] if call.get("enable_reconfigure") else _devices_for_swml(group, _launch)
    # PyTorch returns an existing group if that has the same tag.
    if devices and _backend.find(group, devices[0]) is None:
        _adopt_later(group, devices, store, _launch, ranks)
    return made


def _new_default(create: Callable[..., Any], call: dict[str, Any]) -> Any:
    global _launch
    _launch = None
    _gradients.apply_option(call["group_rank"], call["group_size"])
    if call["group_size"] == 1:
        return create(**call)
    is_known = all(it == "gloo" or it.startswith("nccl") for it in _backend_names(call))
    # A group that can change its ranks would need a new job each time.
    if not is_known or call.get("enable_reconfigure"):
        if "swml" not in _backend_names(call):
            option.refuse(
                "swml takes only groups of Gloo's or NCCL's whose ranks are fixed. Use one, or "
                "leave --wire out."
            )
        _plugin.go_without()
        return create(**call)

    # NCCL may read its variables while the group is made. Gloo waits there for ranks that are late.
    made = None if _has_nccl(call) else create(**call)
    met = _meet(call)
    group, _ = made = made or create(**call)
    if met is None:
        return made
    meeting, launch = met
    is_one_host = len(set(launch.hosts)) == 1
    if launch.way is Way.RDMA and _has_nccl(call):
        option.refuse(
            "NCCL has RDMA here, and so keeps the gradients. Give --no-nccl to send them through "
            "swml all the same, or leave --wire out."
        )
    if devices := _devices_for_swml(group, launch):
        _start(group, devices, meeting, launch, launch.hosts)
    elif is_one_host and launch.way is Way.PLUGIN and group.rank() == 0:
        _log.inform(_ONE_HOST)
    if launch.way is Way.PLUGIN and not is_one_host and _plugin.misses_splits(meeting):
        launch.communicators = Communicators(launch.name, launch.hosts)
        _patch_meshes()
    _launch = launch
    return made


def _backend_names(call: dict[str, Any]) -> Iterable[str]:
    return dist.BackendConfig(call["backend"]).get_device_backend_map().values()


def _has_nccl(call: dict[str, Any]) -> bool:
    return any(it.startswith("nccl") for it in _backend_names(call))


def _meet(call: dict[str, Any]) -> tuple[Meeting, _Launch] | None:
    store = dist.PrefixStore(f"{call['group_name']}/", call["store"])
    try:
        meeting = Meeting(store, call["group_rank"], call["group_size"], _ARRIVAL_TIMEOUT)
        hosts = meeting.hosts()
    except StalledError:
        option.refuse("not all ranks run under `swml run`, with the package installed")
        # Rank 0 may be among the absent, so each host speaks.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            cause = "Not all ranks run under `swml run`, with the package installed."
            _log.warn(f"this run goes on without swml. {cause}")
        _plugin.go_without()
        return None
    meeting.timeout = _START_TIMEOUT
    option.agree(meeting)
    return meeting, _Launch(meeting.name, hosts, _plugin.agree(meeting, hosts))


@functools.cache
def _patch_meshes() -> None:
    def split_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _launch is None or _launch.communicators is None or args:
            return original(*args, **kwargs)
        return _launch.communicators.for_mesh(original, **kwargs)

    _patches.replace(device_mesh, "split_group", split_group)


def _devices_for_swml(group: object, launch: _Launch) -> list[torch.device]:
    if type(group) is not dist.ProcessGroup or group.size() == 1:
        return []
    config = c10d._world.pg_backend_config[group]
    names = dict(pair.split(":") for pair in config.split(","))
    if not all(name in ("gloo", "nccl") for name in names.values()):
        return []
    devices = [it for it in group._device_types if it.type in ("cpu", "cuda")]
    return [it for it in devices if launch.way is Way.BACK_END or names[it.type] == "gloo"]


def _start(
    group: dist.ProcessGroup,
    devices: list[torch.device],
    meeting: Meeting,
    launch: _Launch,
    hosts: list[str],
) -> None:
    """Adopts the group if the back end compiles and joins on all its ranks."""
    launch.has_failed = True
    if not _all_have_succeeded(meeting, _failure_of(_backend.load)):
        return
    _patches.install()
    if not _is_best_left_alone(group, devices, hosts):
        carrier = _adoption.wrap(group, devices, meeting.store, hosts)
        has_joined = False
        try:
            has_joined = _all_have_succeeded(meeting, _failure_of(lambda: _backend.join(carrier)))
        finally:
            if not has_joined:
                carrier.abort()
        if not has_joined:
            return
        _adoption.install(carrier, group, devices, meeting.store)
    elif group.rank() == 0:
        _log.inform(_ONE_HOST)
    launch.has_failed, launch.has_started = False, group.size() == len(launch.hosts)


def _adopt_later(
    group: dist.ProcessGroup,
    devices: list[torch.device],
    store: dist.Store,
    launch: _Launch,
    ranks: list[int],
) -> None:
    hosts = [launch.hosts[rank] for rank in ranks]
    launch.groups_by_name[group.group_name] += 1
    store = dist.PrefixStore(f"{launch.name}/{launch.groups_by_name[group.group_name]}", store)
    if launch.has_started:
        if not _is_best_left_alone(group, devices, hosts):
            carrier = _adoption.wrap(group, devices, store, hosts)
            _adoption.install(carrier, group, devices, store)
    elif launch.way is not Way.BACK_END:
        meeting = Meeting(store, group.rank(), group.size(), _START_TIMEOUT)
        # A second try would wait as long, for the same cause.
        if not any(meeting.gather("failed" if launch.has_failed else "")):
            _start(group, devices, meeting, launch, hosts)


def _is_best_left_alone(
    group: dist.ProcessGroup, devices: list[torch.device], hosts: list[str]
) -> bool:
    """Whether every call would go to NCCL anyway."""
    backends = _backend.plain_backends(group, devices).values()
    is_one_host = len(set(hosts)) == 1
    return all(it.name() != "gloo" for it in backends) and not _backend.spans_hosts(is_one_host)


def _failure_of(step: Callable[[], object]) -> str:
    try:
        step()
    except (Error, OSError, ValueError) as error:
        return str(error)
    return ""


def _all_have_succeeded(meeting: Meeting, own_failure: str) -> bool:
    failures = [(it, rank) for rank, it in enumerate(meeting.gather(own_failure)) if it]
    if failures:
        # A rank that only says that another has failed does not have the cause.
        failure, rank = min(failures, key=lambda it: "its own error says why" in it[0])
        option.refuse(f"swml has not started. Rank {rank}: {failure}")
        if meeting.rank == 0:
            _log.warn(f"this run goes on without swml. Rank {rank}: {failure}")
    return not failures
