"""Runs the calls of an L2 adapter in the background, and signals each result on an eventfd."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from shmcache.integrations._common.connection import logger

T = TypeVar("T")


class TaskQueue(Generic[T]):
    """One kind of task, with a thread of its own so that no other kind waits behind it."""

    def __init__(self, name: str) -> None:
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._name = name
        self._thread = ThreadPoolExecutor(1, f"shmcache-{name}")
        # This starts the thread. A later `submit` that could not would raise, but keep its task.
        self._thread.submit(lambda: None)
        self._ids = itertools.count()
        self._results: dict[int, T] = {}
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], T], failure: T) -> int:
        """Queue `work`, and return the task's id. If it raises, its result is `failure`."""
        task_id = next(self._ids)
        self._thread.submit(self._run, task_id, work, failure)
        return task_id

    def pop(self, task_id: int) -> T | None:
        with self._lock:
            return self._results.pop(task_id, None)

    def pop_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        """Drop the queued tasks, and wait for the running one, which uses its caller's memory."""
        self._thread.shutdown(cancel_futures=True)
        event_fd, self.event_fd = self.event_fd, -1
        if event_fd >= 0:
            os.close(event_fd)

    def _run(self, task_id: int, work: Callable[[], T], result: T) -> None:
        try:
            result = work()
        except Exception:  # The server waits for every task, so each must end with a result.
            logger.exception("shmcache: a %s failed, and is treated as a miss", self._name)
        with self._lock:
            self._results[task_id] = result
        os.eventfd_write(self.event_fd, 1)
