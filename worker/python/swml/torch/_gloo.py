"""The Gloo group that does what swml does not, and what it has in progress."""

from __future__ import annotations

import contextlib
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from swml.torch._tensors import any_overlap, size_in_bytes


def attach(group: dist.ProcessGroup, backend: dist.ProcessGroupGloo) -> None:
    """Makes `backend` the one to which `group` dispatches."""
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)


class Gloo:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.backend = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.group = dist.ProcessGroup(store, rank, size)
        attach(self.group, self.backend)
        self.calls = self.bytes = 0
        self._unfinished: list[tuple[list[range], torch.Future[Any]]] = []
        self._lock = threading.RLock()

    def call(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        spans: list[range],
    ) -> dist.Work:
        work: dist.Work = getattr(self.group, method)(*args, **kwargs)
        is_async = all(getattr(it, "asyncOp", True) for it in (*args, *kwargs.values()))
        with self._lock:
            self.calls += 1
            self.bytes += sum(map(size_in_bytes, tensors))
            self._forget_finished()
            # Some calls have no future, since they do their last step in the program's own wait.
            if is_async and spans and method not in ("send", "recv", "recv_anysource"):
                with contextlib.suppress(RuntimeError):
                    self._unfinished.append((spans, work.get_future()))
        return work

    def is_idle(self) -> bool:
        if self._unfinished:
            self._forget_finished()
        return not self._unfinished

    def calls_on(self, spans: list[range]) -> list[torch.Future[Any]]:
        """Returns the unfinished calls that use any of that memory."""
        with self._lock:
            self._forget_finished()
            return [future for used, future in self._unfinished if any_overlap(used, spans)]

    def _forget_finished(self) -> None:
        with self._lock:
            for call in [call for call in self._unfinished if call[1].done()]:
                self._unfinished.remove(call)
                # On CUDA its last copy may still run, and this puts the caller's stream behind it.
                with contextlib.suppress(RuntimeError):
                    call[1].wait()
