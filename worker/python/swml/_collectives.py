"""Checks the arguments of a call, and describes it for the extension."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from swml._buffers import BYTES, Memory, locate

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from swml._native import Description

Wire = Literal["exact", "bf16", "mxfp8"]


def choose_wire(bf16_on_wire: bool, mxfp8_on_wire: bool) -> Wire:
    if bf16_on_wire and mxfp8_on_wire:
        raise ValueError("values travel in one format: give bf16_on_wire or mxfp8_on_wire")
    return "bf16" if bf16_on_wire else "mxfp8" if mxfp8_on_wire else "exact"


def allreduce(values: Buffer, op: str, wire: Wire) -> Description:
    memory = locate(values, "values", is_written=True)
    _check_numbers(memory)
    return _describe("allreduce", memory, memory, op, wire)


def reduce_scatter(values: Buffer, output: Buffer, op: str, wire: Wire, ranks: int) -> Description:
    whole = locate(values, "values", is_written=False)
    segment = locate(output, "output", is_written=True)
    _check_numbers(whole)
    _check_segments(("values", whole), ("output", segment), ranks)
    return _describe("reduce_scatter", whole, segment, op, wire)


def all_gather(values: Buffer, output: Buffer, ranks: int) -> Description:
    segment = locate(values, "values", is_written=False)
    whole = locate(output, "output", is_written=True)
    _check_segments(("output", whole), ("values", segment), ranks)
    return _describe("all_gather", segment, whole, "sum", "exact")


def _check_numbers(memory: Memory) -> None:
    if memory.type == BYTES:
        raise TypeError(
            f"cannot reduce values of the format {memory.view.format!r}: convert them to int32, "
            "int64, float16, float32 or float64, in this machine's byte order"
        )


def _check_segments(whole: tuple[str, Memory], segment: tuple[str, Memory], ranks: int) -> None:
    (long_name, long), (short_name, short) = whole, segment
    formats = long.view.format, short.view.format
    # One type can have several formats, as int64 has "l" and "q".
    if long.type != short.type or (long.type == BYTES and formats[0] != formats[1]):
        raise TypeError(
            f"`{long_name}` has the format {formats[0]!r} and `{short_name}` {formats[1]!r}: "
            "give both the same type"
        )
    if long.view.nbytes != ranks * short.view.nbytes:
        length, count = (it.view.nbytes // it.view.itemsize for it in (long, short))
        raise ValueError(
            f"`{long_name}` has {length} elements, but needs {ranks * count}: the {count} of "
            f"`{short_name}` for each of {ranks} ranks"
        )


def _describe(pattern: str, values: Memory, output: Memory, op: str, wire: Wire) -> Description:
    size = 1 if values.type == BYTES else values.view.itemsize
    count = min(values.view.nbytes, output.view.nbytes) // size
    owners = values.view, output.view
    return owners, pattern, values.address, output.address, count, values.type, op, wire
