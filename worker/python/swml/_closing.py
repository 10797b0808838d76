"""When and how a worker leaves its job, since other ranks may still need it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from enum import IntEnum
from multiprocessing.util import Finalize, is_exiting

from swml import _native


class Occasion(IntEnum):
    """Why the program closes a worker. PyTorch's back end reads the numbers."""

    ORDINARY = 0
    FAILURE = 1
    INTERRUPT = 2


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` when `owner` is collected or the process exits, but never in a forked child."""
    # Unlike weakref.finalize, this also runs when a process of multiprocessing ends.
    Finalize(owner, close, exitpriority=0)


def close_at_exit(close: Callable[[], None]) -> None:
    close_with(None, close)


def leave(worker: _native.Worker) -> None:
    """Tells the other ranks at once, and serves them until they have the results that it has."""
    # That wait is long if another rank is frozen, which is a reason to press Ctrl-C.
    if occasion() == Occasion.INTERRUPT:
        worker.cancel()
    worker.close()


def occasion() -> Occasion:
    """Judges by the exception that is on its way up, or has ended the program."""
    # Before the exit, `last_value` is only something that an interactive session has survived.
    error = sys.exc_info()[1] or (getattr(sys, "last_value", None) if is_exiting() else None)
    if isinstance(error, KeyboardInterrupt):
        return Occasion.INTERRUPT
    is_failure = error.code if isinstance(error, SystemExit) else error is not None
    if is_failure and not isinstance(error, GeneratorExit):
        return Occasion.FAILURE
    return Occasion.ORDINARY
