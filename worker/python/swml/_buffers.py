"""Finds the memory behind an object that has the buffer protocol."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from swml._native import Memory

_KINDS = {"i": "i", "l": "i", "q": "i", "n": "i", "e": "f", "f": "f", "d": "f"}


def locate(values: Buffer) -> Memory:
    """Returns the memory, whose owner keeps it from being resized."""
    view = memoryview(values)
    kind = _KINDS.get(view.format.lstrip("@=<"))
    if kind is None:
        raise TypeError(
            f"cannot reduce values of the format {view.format!r}: convert them to int32, int64, "
            "float16, float32 or float64, in this machine's byte order"
        )
    if view.readonly:
        raise ValueError("the values are read-only, but the result replaces them: pass a copy")
    if not view.c_contiguous:
        raise ValueError("the values are not contiguous in C order: pass a copy that is")
    address = ctypes.addressof((ctypes.c_char * 0).from_buffer(view))
    return view, address, view.nbytes // view.itemsize, f"{kind}{8 * view.itemsize}"
