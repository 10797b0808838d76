"""Collectives through SwitchML switches, or through shares that the ranks serve themselves.

`Worker` takes NumPy arrays and other buffers. `swml.torch` is the back end for PyTorch.
"""

from swml import _native
from swml._errors import (
    CancelledError,
    Error,
    JobEndedError,
    MismatchError,
    RefusedError,
    StalledError,
    UnreachableError,
)
from swml._statistics import Share, Statistics
from swml._worker import Call, Op, Worker

__version__ = _native.VERSION
__all__ = [
    "Call",
    "CancelledError",
    "Error",
    "JobEndedError",
    "MismatchError",
    "Op",
    "RefusedError",
    "Share",
    "StalledError",
    "Statistics",
    "UnreachableError",
    "Worker",
]
