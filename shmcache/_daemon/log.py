"""A log that never makes its caller wait, and that folds repeats into a count."""

from __future__ import annotations

import logging
import os
import queue
import select
import threading
import time
from dataclasses import dataclass

from shmcache._util.text import printable

_BACKLOG_LINES = 1000
_LINE_CHARACTERS = 4000
_FOLD_SECONDS = 60.0
_FOLDED_KINDS = 1000


class LineWriter:
    """Writes lines to a descriptor from a thread. If nobody reads them, it drops and counts."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # A SimpleQueue has no lock that an exception from a signal handler could leave held.
        self._texts: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        self._erase = ""
        threading.Thread(target=self._run, name="shmcache-log", daemon=True).start()

    def write(self, line: str) -> None:
        """Queue `line` and return at once."""
        if self._texts.qsize() >= _BACKLOG_LINES:
            self._dropped += 1
            return
        self._report_dropped()
        self.show("")
        self._texts.put(f"{line[:_LINE_CHARACTERS]}\n")

    def show(self, status: str) -> None:
        """On a terminal, put `status` where the next status or line will replace it."""
        if (status or self._erase) and self._texts.qsize() < _BACKLOG_LINES:
            self._texts.put(self._erase + status)
            self._erase = "\r\x1b[K" if status else ""

    def flush(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queued lines to be written."""
        self._report_dropped()
        written = threading.Event()
        self._texts.put(written)
        written.wait(timeout)

    def _report_dropped(self) -> None:
        dropped, self._dropped = self._dropped, 0
        if dropped:
            self._texts.put(f"{dropped} log lines were dropped because nobody read the log\n")

    def _run(self) -> None:
        while True:
            text = self._texts.get()
            if isinstance(text, threading.Event):
                text.set()
            else:
                self._send(text.encode(errors="backslashreplace"))

    def _send(self, data: bytes) -> None:
        # os.write, because a thread stuck inside sys.stderr would hold its lock through exit.
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:  # the reader has gone or the disk is full; neither stops a daemon
                return


@dataclass
class _Repeats:
    since: float
    latest: logging.LogRecord
    count: int = 0


class FoldingHandler(logging.Handler):
    """Logs the first of a kind of message at once, and the rest of that minute as one line.

    Messages are of one kind when they differ only in arguments that are numbers.
    """

    def __init__(self, writer: LineWriter, window: float = _FOLD_SECONDS) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._writer = writer
        self._window = window
        self._repeats: dict[tuple[str, ...], _Repeats] = {}

    def emit(self, record: logging.LogRecord) -> None:
        """Write or count `record`."""
        words = [str(arg) for arg in record.args or () if not isinstance(arg, int | float)]
        kind = (record.levelname, str(record.msg), *words)
        self.report_repeats()
        if repeats := self._repeats.get(kind):
            repeats.latest, repeats.count = record, repeats.count + 1
            return
        if len(self._repeats) >= _FOLDED_KINDS:
            self._forget(next(iter(self._repeats)))
        self._repeats[kind] = _Repeats(time.monotonic(), record)
        self._writer.write(printable(self.format(record)))

    def report_repeats(self, *, everything: bool = False) -> None:
        """Write the counts whose time is up."""
        self.acquire()
        try:
            while self._repeats:
                kind, oldest = next(iter(self._repeats.items()))
                if not everything and time.monotonic() - oldest.since < self._window:
                    break
                self._forget(kind)
                if oldest.count and not everything:  # it goes on, so go on folding it
                    self._repeats[kind] = _Repeats(time.monotonic(), oldest.latest)
        finally:
            self.release()

    def _forget(self, kind: tuple[str, ...]) -> None:
        repeats = self._repeats.pop(kind)
        if repeats.count:
            times = "once" if repeats.count == 1 else f"{repeats.count} times"
            self._writer.write(f"{printable(self.format(repeats.latest))} (repeated {times})")
