"""The formats in which floats can travel, and how a thread chooses one for its calls."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from swml.torch import _backend


class Wire(enum.IntEnum):
    """The back end knows these numbers."""

    EXACT = 0
    BF16 = 1
    MXFP8 = 2

    @classmethod
    def named(cls, name: str | None) -> "Wire":
        wires = {None: cls.EXACT, "bf16": cls.BF16, "mxfp8": cls.MXFP8}
        if name not in wires:
            raise ValueError(f'the wire must be "bf16" or "mxfp8", and not {name!r}')
        return wires[name]

    def __str__(self) -> str:
        return self.name.lower()


# A lossy wire leaves other types as they are.
CARRIED_TYPES = (torch.float32, torch.bfloat16)


@contextmanager
def using(wire: Wire) -> Iterator[None]:
    """The reductions that this thread starts meanwhile travel on `wire`."""
    set_wire = _backend.load().swml_torch_set_wire
    previous = set_wire(wire)
    try:
        yield
    finally:
        set_wire(previous)
