"""Tells gradients from the rest, and sends only them on a lossy wire.

A call counts as one of gradients only by the code that makes it, and never by its size or time.
"""

from swml.torch import _log
from swml.torch._gradients import ddp, fsdp, option, watch
from swml.torch._wire import Wire

_is_applied = False


def apply_option(rank: int, size: int) -> None:
    """Does what `swml run --wire` asks for. The start-up hook sees to DeepSpeed."""
    global _is_applied
    if option.wire() is Wire.EXACT or _is_applied:
        return
    if size == 1:
        _log.warn(f"--wire {option.wire()} has no effect, as the program has only one rank")
    else:
        _is_applied = True
        ddp.patch()
        fsdp.patch_first()
        fsdp.patch_second()
        watch.start(speaks=rank == 0)
