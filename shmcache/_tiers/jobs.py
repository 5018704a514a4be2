"""The jobs that one call of a tier runs side by side on other threads."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from types import TracebackType
from typing import Any

_POLL_SECONDS = 0.25
_DONE: Future[None] = Future()
_DONE.set_result(None)


def finishes(job: Future[Any], is_hung: Callable[[], bool]) -> bool:
    """Waits for the job. False if its device hangs first."""
    while True:
        try:
            job.exception(_POLL_SECONDS)
            return True
        except TimeoutError:
            if is_hung():
                return False


class Jobs:
    """Keeps at most `depth` jobs unfinished. Leaving the `with` block waits for all of them.

    A job's exception is raised by a later wait, or at the end of the block. A job whose device
    hangs is left behind.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self.unfinished: dict[Future[None], Callable[[], bool]] = {}

    def add(self, job: Future[None], is_hung: Callable[[], bool] = lambda: False) -> None:
        self.unfinished[job] = is_hung

    def wait_for_room(self) -> None:
        self._finish(self._depth - 1)

    def wait_for_all(self) -> None:
        self._finish(0)

    def _finish(self, leaving: int) -> None:
        while len(self.unfinished) > leaving:
            # No variable may hold a job that raises. The traceback would keep both alive, and with
            # them a reservation in the pool.
            self._pop_oldest().result()

    def _pop_oldest(self) -> Future[None]:
        """Waits for the oldest job. One that is left behind counts as done."""
        job, is_hung = next(iter(self.unfinished.items()))
        is_over = not is_hung() and finishes(job, is_hung)
        del self.unfinished[job]
        return job if is_over else _DONE

    def __enter__(self) -> Jobs:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self.wait_for_all()
        finally:
            while self.unfinished:
                self._pop_oldest()
