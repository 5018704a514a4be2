"""A thread that runs copies in order, so that the engine's own thread only hands them over."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable


class Task:
    """One copy. `work` is called exactly once, and must return at once if it is cancelled."""

    def __init__(self, work: Callable[[threading.Event], None]) -> None:
        self._work = work
        self.cancelled = threading.Event()
        #: This is set once the copy no longer touches the engine's memory.
        self.done = threading.Event()

    def run(self) -> None:
        try:
            self._work(self.cancelled)
        finally:
            self.done.set()


class CopyQueue:
    """An engine has one queue for loads and one for saves, so that no load waits for a save."""

    def __init__(self, name: str) -> None:
        self._changed = threading.Condition()
        self._queued: deque[Task] = deque()
        self._closed = False
        # If the process may have no more threads, that must show at start-up and not in a step.
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, task: Task) -> None:
        with self._changed:
            self._queued.append(task)
            self._changed.notify()

    def cancel(self, task: Task) -> None:
        """End a queued task now, or a running one after its current batch. It does not wait."""
        task.cancelled.set()
        with self._changed:
            if task not in self._queued:
                return
            self._queued.remove(task)
        task.run()

    def wait(self, tasks: Iterable[Task], seconds: float) -> None:
        """Return when these tasks are done, or after `seconds`."""
        deadline = time.monotonic() + seconds
        for task in tasks:
            task.done.wait(deadline - time.monotonic())

    def close(self) -> None:
        """Let the thread end once the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._closed)
            if not self._queued:
                return False
            task = self._queued.popleft()
        task.run()
        return True
