"""Has all ranks use NCCL's plugin or none, since they cannot connect otherwise.

`_swml_run` has named the plugin in NCCL_ENV_PLUGIN by now. NCCL reads that once, when it first
needs a setting, and nothing here makes it do so.
"""

import ctypes
import enum
import functools
import os

import torch
import torch.distributed as dist

from swml.torch import _log
from swml.torch._gradients import option
from swml.torch._meeting import Meeting
from swml.torch._wire import Wire

_VARIABLE, _FILE = "NCCL_ENV_PLUGIN", "libnccl-net-swml.so"
# NCCL cuts a longer path short, and silently goes on without the plugin.
_LONGEST_PATH = 254


class Way(enum.Enum):
    """What carries the sums of NCCL's groups between hosts."""

    PLUGIN = enum.auto()
    BACK_END = enum.auto()
    RDMA = enum.auto()


def agree(meeting: Meeting, hosts: list[str]) -> Way:
    is_too_late = _is_loaded()
    obstacles = meeting.gather(_obstacle())
    is_one_host = len(set(hosts)) == 1
    if any(obstacles):
        rank, cause = next(it for it in enumerate(obstacles) if it[1])
        if meeting.rank == 0 and not all(obstacles):
            _log.warn(f"this run goes on without swml's plugin. Rank {rank}: {cause}")
    elif is_one_host or len(set(hosts)) == len(hosts) or not _any(meeting, _version() >= (2, 31)):
        return Way.PLUGIN

    # The plugin prints its reason, so only one rank of each host asks it.
    asks = not is_one_host and hosts.index(hosts[meeting.rank]) == meeting.rank
    way = Way.RDMA if _any(meeting, asks and _steps_aside()) else Way.BACK_END
    if any(obstacles):
        _turn_off(warns=is_too_late)
        return way
    if way is Way.BACK_END and meeting.rank == 0:
        _log.inform(
            "CUDA tensors go through the back end, as NCCL 2.31 and later give the plugin no sums "
            "of a host with several GPUs"
        )
    # If one rank must keep the plugin, all do.
    if not _any(meeting, is_too_late):
        _turn_off(warns=False)
    return way


def misses_splits(meeting: Meeting) -> bool:
    """Whether NCCL keeps a split that has all nodes from the plugin."""
    return _any(meeting, _version() < (2, 31))


def go_without() -> None:
    """For ranks that have not met. It leaves NCCL as it is outside `swml run`."""
    _turn_off(warns=_is_loaded())


def _turn_off(warns: bool) -> None:
    if _named():
        del os.environ[_VARIABLE]
    if warns:
        _log.warn(
            "NCCL has loaded swml's plugin before this group was made, and cannot connect to ranks "
            "that lack it. Give all ranks the plugin, or give `swml run` --no-nccl."
        )


def _any(meeting: Meeting, is_true: bool) -> bool:
    return any(meeting.gather("yes" if is_true else ""))


def _obstacle() -> str:
    """Returns why this rank's NCCL will not or must not load the plugin, if so."""
    if option.wire() is not Wire.EXACT:
        return "NCCL does not tell a plugin which of its sums are gradients"
    if not _has_nvidias_nccl():
        return "its PyTorch does not use NVIDIA's NCCL"
    if (network := os.environ.get("NCCL_NET", "")).lower() not in ("", "swml"):
        return f"its NCCL_NET is {network}"
    if os.environ.get("NCCL_NET_PLUGIN", "").lower() == "none":
        return "its NCCL_NET_PLUGIN is none"
    # The user has set it up by hand, as an older NCCL needs. NCCL expands the name "swml".
    by_hand = os.environ.get("NCCL_NET_PLUGIN", "").split(",")
    if any(os.path.basename(it) in (_FILE, "swml") for it in by_hand):
        return ""
    if _version() < (2, 28, 7):
        return "its NCCL is older than 2.28.7"
    if not (path := _named()):
        return f"its {_VARIABLE} is {os.environ.get(_VARIABLE) or 'not set'}"
    if len(os.fsencode(path)) > _LONGEST_PATH:
        return f"NCCL takes no path as long as {path}"
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return str(error)
    return ""


@functools.cache
def _steps_aside() -> bool:
    """Whether NCCL has RDMA. A later default group finds the plugin off, and needs the answer."""
    if not (_has_nvidias_nccl() and (path := _named())):
        return False
    try:
        steps_aside = ctypes.CDLL(path).swml_nccl_steps_aside
    except OSError:
        return False
    steps_aside.restype = ctypes.c_bool
    return bool(steps_aside())


def _is_loaded() -> bool:
    """Until the ranks first meet, only NCCL can have loaded it."""
    try:
        return bool((path := _named()) and ctypes.CDLL(path, os.RTLD_NOLOAD))
    except OSError:
        return False


def _has_nvidias_nccl() -> bool:
    return dist.is_nccl_available() and not torch.version.hip


def _version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version()[:3])


def _named() -> str:
    path = os.environ.get(_VARIABLE, "")
    return path if os.path.basename(path) == _FILE else ""
