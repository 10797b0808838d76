"""Finds the memory behind an object that has the buffer protocol."""

from __future__ import annotations

import ctypes
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import Buffer

BYTES = "bytes"
_KINDS = {"i": "i", "l": "i", "q": "i", "n": "i", "e": "f", "f": "f", "d": "f"}

# Setting `argtypes` on ctypes.pythonapi's own functions would affect other packages.
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


class Memory(NamedTuple):
    view: memoryview
    """It keeps the memory from being resized."""
    address: int
    type: str
    """swml's name for the values, such as "f32", or BYTES if it cannot reduce them."""


def locate(values: Buffer, name: str, *, is_written: bool) -> Memory:
    view = memoryview(values)
    # A structure's format has the names of its fields between colons.
    if "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError(f"`{name}` holds Python objects: convert them to numbers")
    if is_written and view.readonly:
        raise ValueError(f"`{name}` is read-only, but the result goes there: pass a copy")
    if not view.c_contiguous:
        raise ValueError(f"`{name}` is not contiguous in C order: pass a copy that is")
    kind = _KINDS.get(view.format.lstrip("@=<"))
    return Memory(view, _address(view), f"{kind}{8 * view.itemsize}" if kind else BYTES)


def _address(view: memoryview) -> int:
    if not view.readonly:
        return ctypes.addressof((ctypes.c_char * 0).from_buffer(view))
    # ctypes takes no read-only buffer. A Py_buffer fits in this, and begins with the address.
    fields = (ctypes.c_size_t * 16)()
    _get_buffer(view, fields, 0)
    address: int = fields[0]
    _release_buffer(fields)
    return address
