"""Sees to it that `swml run --wire` is never silently without effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swml._closing import Occasion, close_at_exit, occasion
from swml.torch import _log
from swml.torch._gradients import option
from swml.torch._statistics import statistics
from swml.torch._wire import CARRIED_TYPES, Wire

_KNOWN = "DDP, FSDP or DeepSpeed"


class _Watch:
    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        # Whether a library that we know has a model, and whether it has come to its gradients.
        self.has_model = False
        self.expects_gradients = False
        # Whether the user has been told what the option does to this program.
        self.is_settled = False
        self.warnings: set[str] = set()
        self.bytes_at_last_step: int | None = None

    def warn(self, text: str) -> None:
        if self.speaks and text not in self.warnings:
            _log.warn(f"--wire {option.wire()} {text}")
        self.warnings.add(text)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self.is_settled:
            return
        if self.expects_gradients:
            self.conclude()
        elif not (self.warnings or self.has_model) and self.has_reduced_as_much_as(optimizer):
            option.refuse(
                f"this program does not reduce its gradients with {_KNOWN}, so swml cannot tell "
                f"them from its other tensors. Call swml.torch.all_reduce_{option.wire()} for "
                "them, and leave --wire out."
            )

    def has_reduced_as_much_as(self, optimizer: torch.optim.Optimizer) -> bool:
        """Libraries make a step of their own to set an optimizer up, so one step proves nothing."""
        before, self.bytes_at_last_step = self.bytes_at_last_step, _traffic(None)[1]
        parameters = [it for group in optimizer.param_groups for it in group["params"]]
        gradients = sum(it.nbytes for it in parameters if it.grad is not None)
        return before is not None and 0 < gradients <= self.bytes_at_last_step - before

    def conclude(self) -> None:
        was_told, self.is_settled = self.is_settled or bool(self.warnings), True
        if was_told:
            return
        if self.expects_gradients:
            self.warn(
                "has no effect, as no gradient has gone through swml. NCCL keeps those within a "
                "host, and a program's own communication hook stays exact."
            )
        else:
            self.warn(f"has had no effect, as the program has reduced no gradient with {_KNOWN}")


_watch: _Watch | None = None


def start(speaks: bool) -> None:
    global _watch
    _watch = watch = _Watch(speaks)
    register_optimizer_step_pre_hook(watch.before_step)
    close_at_exit(lambda: watch.conclude() if occasion() is Occasion.ORDINARY else None)


def note_model() -> None:
    if _watch:
        _watch.has_model = True


def expect_gradients() -> None:
    if _watch:
        _watch.expects_gradients = True


def leave(gradients: str) -> None:
    if _watch:
        _watch.warn(f"leaves {gradients} as they are")


@contextmanager
def sending(wire: Wire, gradients: torch.Tensor, group: dist.ProcessGroup | None) -> Iterator[None]:
    """Notes whether the call that is made meanwhile takes the wire."""
    expect_gradients()
    if gradients.dtype not in CARRIED_TYPES:
        leave(f"gradients of {gradients.dtype}")
    if not _watch or _watch.is_settled or gradients.dtype not in CARRIED_TYPES:
        yield
        return
    calls, _ = _traffic(group)
    yield
    if _traffic(group)[0] > calls:
        _watch.is_settled = True
        if _watch.speaks:
            _log.inform(f"gradients travel as {wire}")


def _traffic(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """Returns the group's calls through swml, and their bytes."""
    try:
        counted = statistics(group)
    except ValueError:
        return 0, 0
    return counted.swml_calls, counted.swml_bytes
