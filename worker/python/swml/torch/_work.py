"""The handles that an allreduce returns to PyTorch."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from swml import _native
from swml._errors import CancelledError, StalledError
from swml.torch._registry import unregister
from swml.torch._staging import Staging, stage
from swml.torch._tensors import memory_of
from swml.torch._threads import TaskThread

_this_thread = threading.local()


class Finished(dist.Work):
    """A call that has ended well already."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class Allreduce(dist.Work):
    """A call in progress. Whichever thread waits for it first does its last steps."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        spans: list[range],
        finisher: TaskThread,
        forget: Callable[[], object],
    ) -> None:
        super().__init__()
        self.spans = spans
        self.has_started = threading.Event()
        self._tensors, self._finisher, self._forget = tensors, finisher, forget
        self._staging: Staging | None = stage(tensors)
        self.is_in_place = type(self._staging) is Staging
        self._calls: deque[tuple[int, _native.Call]] = deque()
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._finishing = threading.RLock()

    def start(
        self, worker: _native.Worker, op: str, bf16_on_wire: bool, prepare: Callable[[], object]
    ) -> None:
        """Gives the values to `worker` after `prepare`. A failure is kept for `wait`."""
        try:
            prepare()
            assert self._staging is not None, "the call was given up"
            with torch.inference_mode():
                for index, chunk in enumerate(self._staging.chunks()):
                    self._calls.append((index, worker.start(memory_of(chunk), op, bf16_on_wire)))
        except BaseException as error:
            # The other ranks would take this rank's next call for this one.
            worker.cancel()
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.has_started.set()

    def give_up(self) -> None:
        """Ends the wait for a start that may never come. The worker must have been cancelled."""
        self._error = CancelledError("the call was interrupted as it began")
        self.has_started.set()

    def finish(self, timeout: float = math.inf) -> bool:
        """Returns whether the call has ended within `timeout` seconds, well or not."""
        deadline = time.monotonic() + timeout

        def left() -> float:
            return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)

        if self._staging is None:
            return True
        try:
            if not (self.has_started.wait(left()) and self._finishing.acquire(timeout=left())):
                return False
            while self._calls and self._staging is not None:
                index, call = self._calls[0]
                # An exception from a signal handler is the caller's, and leaves the call running.
                if not call.wait_for_end(left()):
                    return False
                self._attempt(call.check)
                self._attempt(self._staging.chunk_ended, index)
                self._calls.popleft()
            if self._staging is not None:
                self._attempt(self._staging.finish)
                if self._error is not None:
                    with contextlib.suppress(RuntimeError):
                        self._staging.abandon()
                self._staging = None
                self._forget()
            return True
        finally:
            # After Ctrl-C there is no telling whether the lock was taken.
            with contextlib.suppress(RuntimeError):
                self._finishing.release()

    def finish_in_background(self, then: Callable[[], object] = lambda: None) -> None:
        def task() -> None:
            self.finish()
            _this_thread.runs_callbacks = True
            then()

        # A future's callback may make a call and wait for its future, as PowerSGD's hook does.
        if getattr(_this_thread, "runs_callbacks", False):
            threading.Thread(target=task, name="swml-callback", daemon=True).start()
        else:
            self._finisher.submit(task)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no timeout.
        if not self.finish(timeout.total_seconds() if timeout else math.inf):
            raise StalledError(f"the allreduce has not ended within {timeout}, and goes on")
        unregister(self, self._tensors)
        self.result()
        return True

    def is_completed(self) -> bool:
        return self.finish(0) if self.is_in_place else self._staging is None

    def is_success(self) -> bool:
        self.is_completed()
        return self._error is None

    def exception(self) -> BaseException | None:
        self.is_completed()
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.finish()
        if self._error is not None:
            raise self._error
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            device = self._tensors[0].device
            ended: torch.futures.Future[None] = torch.futures.Future(
                devices=[device] if device.type == "cuda" else None
            )
            # DDP would take the argument of set_exception for a result, so a callback raises it.
            self._future = ended.then(lambda _: self.result())
            self.finish_in_background(lambda: ended.set_result(None))
        return self._future

    def _attempt(self, step: Callable[..., object], *args: object) -> None:
        """Does a step unless an earlier one has failed, and keeps its error."""
        if self._error is None:
            try:
                with torch.inference_mode():
                    step(*args)
            except Exception as error:
                self._error = error
