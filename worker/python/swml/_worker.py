"""`Worker`, one rank of a job, for NumPy arrays and other buffers."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Literal

from swml import _collectives, _native, _statistics
from swml._closing import close_with, leave
from swml._collectives import choose_wire

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

Op = Literal["sum", "avg", "min", "max"]


class Call:
    """A call that has been started. Dropping the handle does not stop it."""

    def __init__(self, call: _native.Call) -> None:
        self._call = call

    def done(self) -> bool:
        """Whether the call has ended, well or not."""
        return self._call.is_done()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the result, and raises the call's error if it has failed.

        After `timeout` seconds it raises TimeoutError. The call goes on then, as after Ctrl-C.
        """
        if not self._call.wait_for_end(math.inf if timeout is None else timeout):
            raise TimeoutError(f"the call has not ended within {timeout} s")
        self._call.check()


class Worker:
    """One rank of a job. Making it waits until every rank has joined.

    All ranks must make the same calls in the same order, with the same type, operator and length.
    The rank, the count and the job's name come from the launcher unless they are given, and the
    other defaults from the SWML_ variables. Timeouts are in seconds.
    """

    def __init__(
        self,
        controller: str | None = None,
        rank: int | None = None,
        workers: int | None = None,
        *,
        job: str | None = None,
        embed: bool | None = None,
        rendezvous: str | None = None,
        interface: str | None = None,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> None:
        if min(operator.index(rank or 0), operator.index(workers or 0)) < 0:
            raise ValueError(f"rank and workers cannot be negative, but are {rank} and {workers}")
        self._worker = _native.Worker(
            {
                "controller": controller or "",
                "rank": rank,
                "workers": workers,
                "job": job,
                "embed": embed,
                "rendezvous": rendezvous,
                "interface": interface,
                "timeout": timeout,
                "call_timeout": call_timeout,
            }
        )
        self._ranks = self._worker.workers()
        close_with(self, functools.partial(leave, self._worker))

    def allreduce(
        self,
        values: Buffer,
        op: Op = "sum",
        *,
        bf16_on_wire: bool = False,
        mxfp8_on_wire: bool = False,
    ) -> None:
        """Replaces each value with its reduction over all ranks. Ctrl-C cancels the worker.

        `bf16_on_wire` halves the traffic of float32, and rounds the inputs and results to bfloat16.
        `mxfp8_on_wire` about quarters it for a sum or an average, and rounds them to 8-bit floats.
        """
        wire = choose_wire(bf16_on_wire, mxfp8_on_wire)
        self._worker.run(_collectives.allreduce(values, op, wire))

    def start(
        self,
        values: Buffer,
        op: Op = "sum",
        *,
        bf16_on_wire: bool = False,
        mxfp8_on_wire: bool = False,
    ) -> Call:
        """Begins an `allreduce`. Until it has ended, leave the values to this worker's calls."""
        wire = choose_wire(bf16_on_wire, mxfp8_on_wire)
        return Call(self._worker.start(_collectives.allreduce(values, op, wire)))

    def reduce_scatter(
        self,
        values: Buffer,
        output: Buffer,
        op: Op = "sum",
        *,
        bf16_on_wire: bool = False,
        mxfp8_on_wire: bool = False,
    ) -> None:
        """As `allreduce`, but `output` gets only this rank's segment of the result.

        `values` has a segment as long as `output` for each rank, and stays as it is, unless
        `output` is this rank's segment of it.
        """
        wire = choose_wire(bf16_on_wire, mxfp8_on_wire)
        self._worker.run(_collectives.reduce_scatter(values, output, op, wire, self._ranks))

    def start_reduce_scatter(
        self,
        values: Buffer,
        output: Buffer,
        op: Op = "sum",
        *,
        bf16_on_wire: bool = False,
        mxfp8_on_wire: bool = False,
    ) -> Call:
        """Begins a `reduce_scatter`. Until it has ended, leave both buffers to this worker."""
        wire = choose_wire(bf16_on_wire, mxfp8_on_wire)
        description = _collectives.reduce_scatter(values, output, op, wire, self._ranks)
        return Call(self._worker.start(description))

    def all_gather(self, values: Buffer, output: Buffer) -> None:
        """Copies every rank's `values` to its segment of every rank's `output`, bit for bit.

        Both have one type, which can be any. `values` may be this rank's segment of `output`.
        """
        self._worker.run(_collectives.all_gather(values, output, self._ranks))

    def start_all_gather(self, values: Buffer, output: Buffer) -> Call:
        """Begins an `all_gather`. Until it has ended, leave both buffers to this worker."""
        return Call(self._worker.start(_collectives.all_gather(values, output, self._ranks)))

    def statistics(self) -> _statistics.Statistics:
        """Returns the counts of packets, and the split of large calls among the shares."""
        return _statistics.read(self._worker)

    def cancel(self) -> None:
        """Makes all calls fail, on every rank. Any thread can do this."""
        self._worker.cancel()

    def close(self) -> None:
        """Cancels unfinished calls, and leaves the job once the others have their results."""
        leave(self._worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
