"""A thread that runs tasks in order."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue


class TaskThread:
    """It starts with its first task. Python would join a ThreadPoolExecutor's thread before exit
    handlers can cancel what that waits for."""

    def __init__(self, name: str) -> None:
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._lock = threading.RLock()
        self._is_stopped = False

    def submit(self, task: Callable[[], object]) -> None:
        """The task must not raise. After `stop` it runs on the caller's thread."""
        with self._lock:
            if not self._is_stopped:
                if self._thread.ident is None:
                    self._thread.start()
                return self._tasks.put(task)
        task()

    def stop(self) -> None:
        """Waits for all tasks."""
        with self._lock:
            self._is_stopped = True
            self._tasks.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            # It must not keep its tensors while the thread is idle.
            del task
