"""What a back end cannot do from inside PyTorch, and so does by replacing Python's view of it.

Each patch leaves groups and calls that are not ours as they were.
"""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from swml.torch import _backend
from swml.torch._backend import ops
from swml.torch._splitting import split_group

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_CALLBACKS_MAKE_CALLS = f"{_HOOKS}.powerSGD_hook"
_CALLBACKS_MAKE_NO_CALLS = (
    f"{_HOOKS}.default_hooks",
    f"{_HOOKS}.mixed_precision_hooks",
    "swml.torch._calls",
)


@functools.cache
def install() -> None:
    replace(dist.ProcessGroup, "_get_backend", _get_backend)
    replace(dist.ProcessGroup, "split_group", split_group)
    replace(dist.Work, "get_future", _get_future)
    if torch.__version__ < "2.14":
        replace(dist, "monitored_barrier", _monitored_barrier)
    for name in "_cuda_synchronize", "_accelerator_synchronizeDevice":
        if hasattr(torch._C, name):
            replace(torch._C, name, _synchronize)


def replace(owner: object, name: str, patch: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    setattr(owner, name, replacement)


def _get_backend(
    original: Callable[..., Backend], group: dist.ProcessGroup, device: torch.device
) -> Backend:
    """Whoever asks wants the methods of Gloo or NCCL, as for splitting or to connect early."""
    ours = _backend.find(group, device)
    if ours is None:
        return original(group, device)
    return original(_backend.inner_group(ours), device)


def _get_future(original: Callable[..., Any], work: dist.Work) -> Any:
    """Lets a call end first, if callbacks of its future may make further calls.

    NCCL's futures are complete at once, so their callbacks run in the program's order. Ours would
    run beside the program, and the ranks could then make their calls in different orders.
    """
    caller = sys._getframe(2).f_globals.get("__name__")
    if caller == _CALLBACKS_MAKE_CALLS:
        ops.settle(work.boxed(), True)
    elif caller not in _CALLBACKS_MAKE_NO_CALLS and torch.cuda.is_initialized():
        ops.settle(work.boxed(), False)
    return original(work)


def _monitored_barrier(
    original: Callable[..., None],
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> None:
    """PyTorch's own refuses every back end that is not named "gloo"."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or dist.get_backend(group) != "swml":
        return original(group, timeout, wait_all_ranks)
    timeout = dist.default_pg_timeout if timeout is None else timeout
    group.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)  # type: ignore[attr-defined]


def _synchronize(original: Callable[..., None], *args: Any) -> None:
    """NCCL's calls are on the GPU, so a program may wait for them by waiting for that."""
    ops.wait_for_gpu_calls()
    original(*args)
