"""The calls that the daemon's start makes to its drives, any of which may never return."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_STALL_SECONDS = 5.0
# With no other drive to go on with, it is worth waiting for one that has to spin up.
_LONGEST_SECONDS = 60.0


def ask_each(folders: Iterable[Path], call: Callable[[Path], T]) -> dict[Path, Future[T]]:
    """Makes the calls side by side, and waits. The future of a drive that hangs is not done."""

    def run(folder: Path, answer: Future[T]) -> None:
        try:
            answer.set_result(call(folder))
        except Exception as error:
            answer.set_exception(error)

    give_up = time.monotonic() + _LONGEST_SECONDS
    answers: dict[Path, Future[T]] = {folder: Future() for folder in folders}
    for task in answers.items():
        # An executor's thread would keep the process from exiting.
        threading.Thread(target=run, args=task, name="shmcache-disk-open", daemon=True).start()
    waiting = set(answers.values())
    while waiting and time.monotonic() < give_up:
        done, waiting = wait(waiting, give_up - time.monotonic(), FIRST_COMPLETED)
        if any(map(has_worked, done)):
            give_up = min(give_up, time.monotonic() + _STALL_SECONDS)
    return answers


def has_worked(answer: Future[T]) -> bool:
    return answer.done() and answer.exception() is None


def no_answer_from(folder: Path) -> str:
    return f"cannot use {folder} as the disk tier: the drive does not answer."
