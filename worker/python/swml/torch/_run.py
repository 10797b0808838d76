"""What `swml run` does with each new group. If swml cannot start, the run goes on without it."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from swml import Error, StalledError
from swml.torch import _adoption, _backend, _patches
from swml.torch._meeting import Meeting

# Ranks without swml never come, and wait in their first call for as long as this.
_ARRIVAL_TIMEOUT = timedelta(minutes=2)
# One host may have the back end in its cache while another compiles it.
_START_TIMEOUT = timedelta(minutes=30)


@dataclass
class _Launch:
    """What the default group's ranks have learnt, so that later groups need not meet."""

    name: str
    hosts: list[str]
    # A group can get the name of one that has been destroyed.
    groups_by_name: Counter[str] = field(default_factory=Counter)


_launch: _Launch | None = None


def new_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for `create`, which is PyTorch's `_new_process_group_helper`."""
    global _launch
    is_default = not dist.is_initialized()
    if is_default:
        _launch = None
    group, store = made = create(*args, **kwargs)
    # A group that can change its ranks would need a new job each time.
    if not kwargs.get("enable_reconfigure") and (devices := _devices_for_swml(group)):
        if is_default:
            _launch = _adopt_default(group, devices, store)
        # PyTorch returns an existing group if that has the same tag.
        elif _launch is not None and _backend.find(group, devices[0]) is None:
            _adopt_later(group, devices, store, _launch, ranks=args[2])
    return made


def _devices_for_swml(group: object) -> list[torch.device]:
    if type(group) is not dist.ProcessGroup or group.size() == 1:
        return []
    config = c10d._world.pg_backend_config[group]
    pairs = dict(pair.split(":") for pair in config.split(","))
    if not all(name in ("gloo", "nccl") for name in pairs.values()):
        return []
    return [it for it in group._device_types if it.type in ("cpu", "cuda")]


def _adopt_default(
    group: dist.ProcessGroup, devices: list[torch.device], store: dist.Store
) -> _Launch | None:
    try:
        meeting = Meeting(store, group.rank(), group.size(), _ARRIVAL_TIMEOUT)
        hosts = meeting.hosts()
    except StalledError:
        # Rank 0 may be among the absent, so each host speaks.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            cause = "Not all ranks run under `swml run`, with the package installed."
            _say(f"warning: this run goes on without swml. {cause}", is_warning=True)
        return None
    meeting.timeout = _START_TIMEOUT
    if not _all_have_succeeded(meeting, _failure_of(_backend.load)):
        return None
    _patches.install()
    launch = _Launch(meeting.name, hosts)
    is_one_host = len(set(launch.hosts)) == 1
    if _is_best_left_alone(group, devices, is_one_host):
        if group.rank() == 0:
            _say("all ranks are on one host, so their sums stay with NCCL", is_warning=False)
        return launch
    carrier = _adoption.wrap(group, devices, meeting.store, is_one_host)
    if not _all_have_succeeded(meeting, _failure_of(lambda: _backend.join(carrier))):
        carrier.abort()
        return None
    _adoption.install(carrier, group, devices, meeting.store)
    return launch


def _adopt_later(
    group: dist.ProcessGroup,
    devices: list[torch.device],
    store: dist.Store,
    launch: _Launch,
    ranks: list[int],
) -> None:
    is_one_host = len({launch.hosts[rank] for rank in ranks}) == 1
    if not _is_best_left_alone(group, devices, is_one_host):
        launch.groups_by_name[group.group_name] += 1
        store = dist.PrefixStore(f"{launch.name}/{launch.groups_by_name[group.group_name]}", store)
        _adoption.install(_adoption.wrap(group, devices, store, is_one_host), group, devices, store)


def _is_best_left_alone(
    group: dist.ProcessGroup, devices: list[torch.device], is_one_host: bool
) -> bool:
    """Whether every call would go to NCCL anyway."""
    backends = _backend.plain_backends(group, devices).values()
    return all(it.name() != "gloo" for it in backends) and not _backend.spans_hosts(is_one_host)


def _failure_of(step: Callable[[], object]) -> str:
    try:
        step()
    except (Error, OSError, ValueError) as error:
        return str(error)
    return ""


def _all_have_succeeded(meeting: Meeting, own_failure: str) -> bool:
    failures = [(it, rank) for rank, it in enumerate(meeting.gather(own_failure)) if it]
    if failures and meeting.rank == 0:
        # A rank that only says that another has failed does not have the cause.
        failure, rank = min(failures, key=lambda it: "its own error says why" in it[0])
        _say(f"warning: this run goes on without swml. Rank {rank}: {failure}", True)
    return not failures


def _say(text: str, is_warning: bool) -> None:
    silent = ("off", "error") if is_warning else ("off", "error", "warn")
    if os.environ.get("SWML_LOG", "").strip().lower() not in silent:
        sys.stderr.write(f"swml: {text}\n")
