"""Whether this rank's NCCL will load swml's plugin, which `_swml_run` has named to it by now.

NCCL reads NCCL_ENV_PLUGIN once, when it first needs a setting. Nothing here makes it do so.
"""

import ctypes
import os

import torch
import torch.distributed as dist

_VARIABLE, _FILE = "NCCL_ENV_PLUGIN", "libnccl-net-swml.so"
# NCCL cuts a longer path short, and silently goes on without the plugin.
_LONGEST_PATH = 254


def obstacle() -> str:
    """Returns why NCCL will not load the plugin, if it will not."""
    if not dist.is_nccl_available() or torch.version.hip:
        return "its PyTorch does not use NVIDIA's NCCL"
    # The user has set it up by hand, as an older NCCL needs. NCCL expands the name "swml".
    by_hand = os.environ.get("NCCL_NET_PLUGIN", "").split(",")
    if any(os.path.basename(it) in (_FILE, "swml") for it in by_hand):
        return ""
    if torch.cuda.nccl.version()[:3] < (2, 28, 7):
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


def is_loaded() -> bool:
    """Before the first call of `obstacle`, only NCCL can have loaded it."""
    try:
        return bool((path := _named()) and ctypes.CDLL(path, os.RTLD_NOLOAD))
    except OSError:
        return False


def turn_off() -> None:
    """Leaves NCCL as it is on a rank that does not run under `swml run`."""
    if _named():
        del os.environ[_VARIABLE]


def _named() -> str:
    path = os.environ.get(_VARIABLE, "")
    return path if os.path.basename(path) == _FILE else ""
