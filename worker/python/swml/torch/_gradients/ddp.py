"""DDP's gradients. Its reducer gets a group of its own, whose allreduces are lossy.

A communication hook would not do: a model can have only one, and DDP divides by the ranks that
still have input only if it has none.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from swml.torch import _patches
from swml.torch._gradients import calls, option, watch

# A reducer holds only the C++ half of its group.
_groups: weakref.WeakKeyDictionary[object, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def patch() -> None:
    _patches.replace(DistributedDataParallel, "_ddp_init_helper", _make_reducer)
    _patches.replace(DistributedDataParallel, "register_comm_hook", _register_comm_hook)
    _patches.replace(dist.Reducer, "_update_process_group", _update_process_group)


class _LossyGroup(dist.ProcessGroup):
    """Besides gradients, a reducer adds only integers, which no wire changes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg, arg-type]
        self._group = group

    # A compiled model runs its reducer too, and Dynamo cannot trace this group.
    @torch._disable_dynamo
    def allreduce(self, tensors: list[torch.Tensor], *options: Any) -> Any:  # type: ignore[override]
        def call() -> dist.Work:
            return self._group.allreduce(tensors, *options)

        if not tensors[0].is_floating_point():
            return call()
        return calls.send(option.wire(), call, tensors[0], self._group)

    @torch._disable_dynamo
    def broadcast(self, *args: Any) -> Any:
        return self._group.broadcast(*args)


def _make_reducer(
    original: Callable[..., None], model: DistributedDataParallel, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    watch.note_model()
    model.reducer._update_process_group(model.process_group)


def _update_process_group(
    original: Callable[..., None], reducer: object, group: dist.ProcessGroup
) -> None:
    _groups[reducer] = lossy = _LossyGroup(group)
    original(reducer, lossy)


def _register_comm_hook(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    watch.leave("the gradients of a model with its own communication hook")
