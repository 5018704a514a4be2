"""Keeps this node's table of clears and the server's the same.

Once a clear has returned, no node that reaches the server may load cleared KV from a tier. A read
from the server checks the table's version in its own pipeline, so that holds for it at no cost. A
read from the disk must not wait for the server, so it relies on a lease instead:

1. A node trusts its table for `TRUST_SECONDS` from the moment at which it *sent* a request whose
   reply showed the table to be current. It sends several a second.
2. A clear returns only `TRUST_SECONDS` after the server has accepted it.

So every lease that was given without the clear has ended by then. Only durations are compared,
never two nodes' clocks. A node whose server does not answer is cut off, and serves its disk.
"""

from __future__ import annotations

import logging
import math
import socket
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from shmcache._tiers.invalidation import OVERFLOW, Clears
from shmcache._tiers.record import TierError
from shmcache._tiers.remote.connection import TIMEOUT_SECONDS, Unreachable
from shmcache._tiers.remote.server_table import Snapshot
from shmcache._tiers.remote.tier import RemoteTier

log = logging.getLogger(__name__)

TRUST_SECONDS = 1.0

# A daemon can die between writing a stamp and the version, so the whole table is read this often.
# A long table is read less often, so that reading it takes at most this share of a core.
_EXCHANGE_SECONDS, _EXCHANGE_SHARE, _LONGEST_EXCHANGE_SECONDS = 1.0, 0.0005, 30.0
_ERASE_SECONDS = 1.0
# The table is checked more often for a while after each read of the disk, which needs the lease.
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS, _BUSY_SECONDS = 0.1, 0.4, 10.0
# Checks overlap when the server is slow, so that the lease is renewed before it ends.
_MAX_CHECKS = 5
_SLOW_SECONDS, _SLOW_CHECKS, _SLOW_LOG_SECONDS = 0.2, 3, 60.0


class ServerSync:
    def __init__(self, clears: Clears, remote: RemoteTier) -> None:
        self._clears, self._remote = clears, remote
        self._due = threading.Event()
        self._pause = 0.0  # The first step opens its thread's connection, ahead of any urgent one.
        self._changed = threading.Condition()
        self._checked_at = -math.inf  # When the request that gave the current lease was sent.
        self._wait_until: float | None = None  # When reads stop waiting for an ended lease.
        self._exchanged_at = -math.inf  # When the last exchange to end had begun.
        self._checkers = ThreadPoolExecutor(_MAX_CHECKS, "shmcache-tier-check")
        self._checks: list[Future[None]] = []
        self._last_check, self._last_read = 0.0, -math.inf
        self._slow_checks, self._slow_logged_at = 0, -math.inf
        # Each item is a count of clears, the time at which they may return, and whether they
        # have reached the table that every node reads.
        self._published: deque[tuple[int, float, bool]] = deque([(0, 0.0, True)])

    def close(self) -> None:
        self._checkers.shutdown()

    def wake(self) -> None:
        """Has the table exchanged at once."""
        self._due.set()

    def step(self) -> None:
        """Waits until an exchange is due, and makes it."""
        self._due.wait(self._pause)
        self._due.clear()
        began = time.thread_time()
        self.exchange()
        pause = min((time.thread_time() - began) / _EXCHANGE_SHARE, _LONGEST_EXCHANGE_SECONDS)
        is_idle = self._remote.snapshot is not None and not self._remote.owed_removals
        self._pause = max(pause, _EXCHANGE_SECONDS) if is_idle else _EXCHANGE_SECONDS

    def erase(self, stopping: threading.Event) -> None:
        """Waits a moment, and erases from the server what has been cleared, if that is due."""
        stopping.wait(_ERASE_SECONDS)
        if (snapshot := self._remote.snapshot) and not stopping.is_set():
            self._remote.eraser.step(snapshot, stopping.wait)

    def erase_backlog(self) -> int:
        """How many clears and deletes may still have bytes on the server."""
        remote = self._remote
        clears = max(remote.eraser.backlog(remote.snapshot), self._clears.unpublished)
        return clears + len(remote.owed_removals)

    def exchange(self) -> None:
        """Reads the server's table, takes in its news, and sends it ours."""
        began, snapshot = time.monotonic(), None
        try:
            snapshot = self._exchange()
        except Unreachable:
            pass  # The topology has counted and logged it.
        except TierError as error:
            self._remote.counters.fail(str(error))
        finally:
            if snapshot and not self._remote.snapshot:
                log.info("the remote tier is in use")
            with self._changed:
                self._remote.snapshot, self._exchanged_at = snapshot, began
                if snapshot:
                    self._renew(began)
                self._changed.notify_all()

    def _exchange(self) -> Snapshot:
        clears, table = self._clears, self._remote.table
        taken = clears.begin_exchange()
        snapshot = table.read()
        news, to_publish, complete, fleet, horizon = clears.merge_server(snapshot)
        if fleet not in snapshot.fleets and snapshot.is_primary:
            table.add_fleet(fleet)
        self._remote.retry_removals(snapshot)  # This comes before any read that the table allows.
        if news and not clears.overflowed:  # A full table forgets even its own clears.
            self._log_news(news, snapshot)
        if to_publish:
            origin = socket.gethostname()
            if clears.overflowed:
                origin += f", because {OVERFLOW}"
            table.write(snapshot, to_publish, origin)
            self._remote.eraser.note_sent(to_publish)
            clears.note_published(to_publish)
            log.info("sent a clear of %s to every node", clears.describe(to_publish))
        if horizon > snapshot.horizon and snapshot.is_primary and complete:
            table.raise_horizon(horizon)
        if to_publish or not complete:
            self.wake()
        if complete and taken > self._published[-1][0]:
            self._published.append((taken, time.monotonic() + TRUST_SECONDS, snapshot.is_primary))
        return snapshot

    def _log_news(self, news: set[int], snapshot: Snapshot) -> None:
        # A new pool finds every clear of the past, its own node's too, which is no cause for alarm.
        level = logging.INFO if self._exchanged_at == -math.inf else logging.WARNING
        origin = snapshot.origin_of(news)
        log.log(
            level,
            "a clear from the server has emptied %s in this pool and its tiers%s",
            self._clears.describe(news),
            f"; it was sent there by {origin}" if origin else "",
        )

    def poll_seconds(self) -> float:
        """How soon `poll` and `settled` are to be called again."""
        is_busy = (
            self._clears.taken > self._published[0][0]
            or self._slow_checks
            or time.monotonic() < self._last_read + _BUSY_SECONDS
        )
        return _BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS

    def poll(self) -> None:
        """Renews the lease in the background. One thread calls this."""
        snapshot, now = self._remote.snapshot, time.monotonic()
        if snapshot is None:
            if self._remote.topology.any_up:
                self.wake()
            return
        if self._clears.taken > self._published[-1][0]:
            self.wake()
        ended = [check for check in self._checks if check.done()]
        self._checks = [check for check in self._checks if check not in ended]
        spaced = now - self._last_check >= TRUST_SECONDS / _MAX_CHECKS
        if not self._checks or (spaced and len(self._checks) < _MAX_CHECKS):
            self._last_check = now
            self._checks.append(self._checkers.submit(self._check, snapshot))
        for check in ended:
            check.result()

    def _check(self, snapshot: Snapshot) -> None:
        sent = time.monotonic()
        if not self._remote.table.is_current(snapshot):
            self.wake()
            return
        with self._changed:
            self._renew(sent)
            self._changed.notify_all()
        self._note_latency(time.monotonic() - sent)

    def _renew(self, sent: float) -> None:
        """Takes the lease that the reply to a request gives. The caller holds `_changed`."""
        self._checked_at = max(self._checked_at, sent)
        if time.monotonic() - sent < TIMEOUT_SECONDS:
            self._wait_until = None

    def _note_latency(self, seconds: float) -> None:
        self._slow_checks = self._slow_checks + 1 if seconds >= _SLOW_SECONDS else 0
        now = time.monotonic()
        if self._slow_checks >= _SLOW_CHECKS and now - self._slow_logged_at >= _SLOW_LOG_SECONDS:
            self._slow_logged_at = now
            log.warning(
                "remote tier: the server is slow, and takes %.1f s to answer. "
                "Prefetches that need it will be late.",
                seconds,
            )

    def settled(self) -> tuple[int, bool]:
        """How many clears may return now, and whether they have reached every node."""
        if not self._remote.available:
            return self._clears.taken, False
        while len(self._published) > 1 and self._published[1][1] <= time.monotonic():
            self._published.popleft()
        count, _, everywhere = self._published[0]
        return count, everywhere

    def wait_until_trusted(self, asked_at: float) -> None:
        """Returns once the table has each clear that returned before `asked_at`.

        It also returns once this node counts as cut off. The timeout runs from the first call that
        finds the lease ended, since the lease may have ended because this daemon was stopped. Later
        calls share that timeout until the server answers in time again, so a server that is too
        slow does not hold up every read.
        """

        def may_read() -> bool:
            return self._checked_at + TRUST_SECONDS > asked_at or not self._remote.available

        self._last_read = asked_at
        with self._changed:
            if may_read():
                return
            if self._wait_until is None:
                self._wait_until = time.monotonic() + TIMEOUT_SECONDS
                self.wake()
            self._changed.wait_for(may_read, self._wait_until - time.monotonic())

    def wait_for_exchange(self) -> None:
        """Has the table exchanged, and waits for that."""
        called = time.monotonic()
        self.wake()
        with self._changed:
            self._changed.wait_for(lambda: self._exchanged_at >= called, 4 * TIMEOUT_SECONDS)
