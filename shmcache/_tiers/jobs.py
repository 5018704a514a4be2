"""The jobs that one call of a tier runs side by side on a pool of threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from types import TracebackType


class Jobs:
    """Keeps at most `depth` jobs unfinished. Leaving the `with` block waits for all of them.

    A job's exception is raised by a later `submit`, or at the end of the block.
    """

    def __init__(self, executor: Executor, depth: int) -> None:
        self._executor, self._depth = executor, depth
        self.unfinished: deque[Future[None]] = deque()

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        self._finish(self._depth - 1)
        self.unfinished.append(self._executor.submit(job, *arguments))

    def _finish(self, leaving: int) -> None:
        while len(self.unfinished) > leaving:
            self.unfinished.popleft().result()

    def __enter__(self) -> Jobs:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            wait(self.unfinished)
            if kind is None:
                self._finish(0)
        finally:
            self.unfinished.clear()
