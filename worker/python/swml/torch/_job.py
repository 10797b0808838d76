"""A group's job: it joins, and gives calls to the worker in the order in which they were made.

A blocking call on a flat host tensor runs on the caller's thread, and an asynchronous one starts
there. One that must wait first, for the join, its device or a copy from or to the same memory,
goes to the starter thread, and so do those behind it. The finisher thread completes futures.
"""

from __future__ import annotations

import functools
import math
import os
import resource
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from swml import _native
from swml._closing import is_failing, leave
from swml._errors import CancelledError
from swml.torch._gloo import Gloo
from swml.torch._meeting import Meeting, wait_until
from swml.torch._registry import register
from swml.torch._signals import handlers_deferred
from swml.torch._staging import needs_no_staging
from swml.torch._tensors import any_overlap, memory_of, spans_of
from swml.torch._threads import TaskThread
from swml.torch._work import Allreduce, Finished

# A call that is copied waits for the one this far before it, so that none further back can overlap.
_WINDOW = 32


class Job:
    def __init__(self, gloo: Gloo, timeout: timedelta) -> None:
        self.calls = self.bytes = 0
        self._gloo, self._timeout, self._process = gloo, timeout, os.getpid()
        self.worker = _native.Worker()
        _raise_file_limit()
        self._meeting: Meeting | None = None
        self._has_joined = self._is_cancelled = False
        self._join_error: Exception | None = None
        # Each call is there under its number until it has finished. None before `_oldest` is.
        self._unfinished: dict[int, Allreduce] = {}
        self._oldest = self._next = 0
        self._lock = threading.RLock()
        self._starter, self._finisher = TaskThread("swml-starter"), TaskThread("swml-finisher")

    def join_now(self) -> None:
        self._meeting = Meeting(self._gloo.group, self.worker, self._timeout)
        try:
            self._join()
        except BaseException:
            self.close()
            raise

    def allreduce(
        self, tensors: list[torch.Tensor], op: str, bf16_on_wire: bool, is_async: bool
    ) -> dist.Work:
        if os.getpid() != self._process:
            raise ValueError("this process is a fork of the group's rank: make calls in that one")
        if is_async:
            with self._lock:
                self._count(tensors)
                work = self._start(tensors, op, bf16_on_wire)
            register(work, tensors)
            return work
        with handlers_deferred():
            with self._lock:
                self._count(tensors)
                is_idle = self._has_joined and not self._unfinished and self._gloo.is_idle()
                if is_idle and needs_no_staging(tensors):
                    self.worker.allreduce(memory_of(tensors[0]), op, bf16_on_wire)
                    return Finished(tensors)
                work = self._start(tensors, op, bf16_on_wire)
            work.wait()
            return work

    def wait_for_calls(self, spans: list[range] | None = None) -> None:
        """Waits for the calls that use that memory, or else for all, and raises their errors."""
        for work in list(self._unfinished.values()):
            if spans is None or any_overlap(work.spans, spans):
                work.result()

    def cancel(self) -> None:
        self._is_cancelled = True
        self.worker.cancel()

    def close(self) -> None:
        """Lets unfinished calls end as Gloo does, unless the program is failing, and leaves."""
        if os.getpid() != self._process:
            return
        try:
            # Cancelling takes this rank's share away, so calls that have ended must not cause it.
            timeout = 0 if is_failing() else math.inf
            for work in list(self._unfinished.values()):
                work.finish(timeout)
        finally:
            if self._unfinished:
                self.cancel()
            self._starter.stop()
            leave(self.worker)
            self._finisher.stop()

    def _count(self, tensors: list[torch.Tensor]) -> None:
        self.calls += 1
        self.bytes += sum(tensor.nbytes for tensor in tensors)

    def _start(self, tensors: list[torch.Tensor], op: str, bf16_on_wire: bool) -> Allreduce:
        if self._meeting is None:
            self._meeting = Meeting(self._gloo.group, self.worker, self._timeout)
        while self._oldest < self._next and self._has_finished(self._oldest):
            self._oldest += 1
        number, spans = self._next, spans_of(tensors)
        forget = functools.partial(self._unfinished.pop, number, None)
        work = Allreduce(tensors, spans, self._finisher, forget)
        # The worker orders the calls that it reduces in place, but knows nothing of copies.
        ours = [
            other
            for earlier in range(max(self._oldest, number - _WINDOW), number)
            if (other := self._unfinished.get(earlier)) is not None
            and not (work.is_in_place and other.is_in_place)
            and (earlier == number - _WINDOW or any_overlap(other.spans, spans))
        ]
        gloos = self._gloo.calls_on(spans)

        def prepare() -> None:
            self._join()
            for other in ours:
                other.finish()
            for future in gloos:
                self._wait_until(future.done)
                future.wait()
                if tensors[0].is_cuda:
                    # That wait has only put this thread's stream behind Gloo's copy.
                    torch.cuda.current_stream(tensors[0].device).synchronize()

        def start() -> None:
            work.start(self.worker, op, bf16_on_wire, prepare)

        last = self._unfinished.get(number - 1)
        is_next = self._has_joined and (last is None or last.has_started.is_set())
        try:
            self._next, self._unfinished[number] = number + 1, work
            if is_next and not ours and not gloos and not tensors[0].is_cuda:
                start()
            else:
                self._starter.submit(start)
        except BaseException:
            # Ctrl-C can come at any point, and nobody must wait for a call that never starts.
            self.cancel()
            work.give_up()
            raise
        if not work.is_in_place:
            work.finish_in_background()
        return work

    def _has_finished(self, number: int) -> bool:
        work = self._unfinished.get(number)
        return work is None or work.is_completed()

    def _join(self) -> None:
        """Joins unless it has. If that fails, every call gets the same error."""
        if self._join_error is not None:
            raise self._join_error
        if self._has_joined:
            return
        assert self._meeting is not None
        try:
            self._wait_until(self._meeting.exchange.is_completed)
            self.worker.join_introduced(self._meeting.cards())
        except Exception as error:
            self._join_error = error
            raise
        self._has_joined = True

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        wait_until(lambda: is_ready() or self._is_cancelled)
        if self._is_cancelled:
            raise CancelledError("the group was aborted or destroyed")


def _raise_file_limit() -> None:
    """A job has a socket for each share, so many groups would pass the usual soft limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
