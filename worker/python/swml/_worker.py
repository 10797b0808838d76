"""`Worker`, one rank of a job, for NumPy arrays and other buffers."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Literal

from swml import _native, _statistics
from swml._buffers import locate
from swml._closing import close_with, leave

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

Op = Literal["sum", "avg", "min", "max"]


class Call:
    """An allreduce that has been started. Dropping the handle does not stop it."""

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
        close_with(self, functools.partial(leave, self._worker))

    def allreduce(self, values: Buffer, op: Op = "sum", *, bf16_on_wire: bool = False) -> None:
        """Replaces each value with its reduction over all ranks. Ctrl-C cancels the worker.

        `bf16_on_wire` halves the traffic of float32, and rounds the inputs and results to bfloat16.
        """
        self._worker.allreduce(locate(values), op, bf16_on_wire)

    def start(self, values: Buffer, op: Op = "sum", *, bf16_on_wire: bool = False) -> Call:
        """Begins an `allreduce`. Until it has ended, leave the values to this worker's calls."""
        return Call(self._worker.start(locate(values), op, bf16_on_wire))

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
