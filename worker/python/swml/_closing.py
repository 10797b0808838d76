"""Closes a worker that the program has not closed, since other ranks may need its share."""

from collections.abc import Callable
from multiprocessing.util import Finalize


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` when `owner` is collected or the process exits, but never in a forked child."""
    # Unlike weakref.finalize, this also runs when a process of multiprocessing ends.
    Finalize(owner, close, exitpriority=0)
