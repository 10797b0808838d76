"""Puts the reductions of a library's own function on a wire, but none of the program's hooks.

A reduction is lossy only while a marked function runs, and only if an intercepted module makes it.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from swml.torch import _patches
from swml.torch._gradients import option, watch
from swml.torch._wire import Wire, using

_REDUCTIONS = {"all_reduce", "reduce_scatter_fn", "reduce_scatter_single", "reduce_scatter_tensor"}
_marked = ContextVar("swml_wire", default=Wire.EXACT)


def mark(owner: object, name: str, choose: Callable[..., Wire] | None = None) -> None:
    """Declares that the function reduces only gradients. `choose` gets its first argument."""

    def marked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wire = choose(args[0]) if choose else option.wire()
        token = _marked.set(wire)
        watch.expect_gradients()
        try:
            return original(*args, **kwargs)
        finally:
            _marked.reset(token)

    # In a version without it the gradients stay exact, which `watch` reports.
    if hasattr(owner, name):
        _patches.replace(owner, name, marked)


def intercept(module: ModuleType) -> None:
    """Replaces the module's `dist`, which is torch.distributed or a library's likeness of it."""
    if hasattr(module, "dist"):
        vars(module)["dist"] = _Distributed(module.dist)


def send(wire: Wire, call: Callable[[], Any], gradients: torch.Tensor, group: Any) -> Any:
    with watch.sending(wire, gradients, group), using(wire):
        return call()


class _Distributed:
    def __init__(self, original: ModuleType) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        if name not in _REDUCTIONS or (wire := _marked.get()) is Wire.EXACT:
            return found

        @functools.wraps(found)
        def reduce(*args: Any, **kwargs: Any) -> Any:
            tensor = next(it for it in (*args, *kwargs.values()) if isinstance(it, torch.Tensor))
            return send(wire, lambda: found(*args, **kwargs), tensor, kwargs.get("group"))

        return reduce
