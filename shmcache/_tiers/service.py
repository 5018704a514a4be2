"""The daemon's threads for the tiers: a writer for each, some readers, and one for clears."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from shmcache._pool.mapping import Pool
from shmcache._tiers.base import Tier
from shmcache._tiers.channel import Channel
from shmcache._tiers.chunks import Chunks
from shmcache._tiers.config import TierConfig
from shmcache._tiers.counters import DISK, REMOTE, TierCounters
from shmcache._tiers.disk.folder import DiskFolder
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.reader import Reader
from shmcache._tiers.record import TierError
from shmcache._tiers.remote.url import RemoteUrl
from shmcache._tiers.writer import Writer
from shmcache.errors import ShmCacheError

if TYPE_CHECKING:
    from shmcache._tiers.remote.tier import RemoteTier

log = logging.getLogger(__name__)

_READERS = 4
_WRITER_IDLE_SECONDS = 0.02  # A store makes no system call to wake the writer.
_CLEAR_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 1.0
_AFTER_FAULT_SECONDS = 0.2
_SCAN_WAIT_SECONDS = 5.0


class TierService:
    """Runs the tiers of `config` for `pool`. With none configured, it only switches them off."""

    def __init__(self, pool: Pool, config: TierConfig) -> None:
        self._pool = pool
        self._config = config
        self._channel = Channel(pool)
        self._threads: list[threading.Thread] = []
        self._held = contextlib.ExitStack()
        self._stopping = threading.Event()
        self._write_until = math.inf
        self._next_sweep = 0.0

    def start(self) -> None:
        """Raises `ShmCacheError` if a tier cannot be set up. A server that is down is no error."""
        config, channel = self._config, self._channel
        config.check()
        if config.disk is None and config.url is None:
            channel.switch_off()
            return
        with contextlib.ExitStack() as held:
            chunks = held.enter_context(contextlib.closing(Chunks(self._pool)))
            tiers: list[Tier] = []
            disk = remote = None
            if config.folder is not None and config.disk_size is not None:
                folder = DiskFolder(config.folder)
                disk = folder, DiskTier(folder, config.disk_size, TierCounters(self._pool, DISK))
                tiers.append(held.enter_context(contextlib.closing(disk[1])))
                if folder.was_damaged:
                    disk[1].counters.fail(f"{folder.path}/marks is lost or damaged; starting empty")
            if config.url is not None:
                remote = _remote_tier(config.url, TierCounters(self._pool, REMOTE))
                tiers.append(held.enter_context(contextlib.closing(remote)))
                _attempt(remote.prepare, remote.counters)
            self._clears = Clears(channel, disk, remote)
            self._clears.refresh()
            channel.switch_on(
                [tier.counters.tier for tier in tiers], disk[0].path if disk else None
            )
            self._held = held.pop_all()
        reader = Reader(channel, chunks, self._clears, tiers)
        for tier in tiers:
            writer = Writer(channel, chunks, self._clears, tier)
            self._spawn(f"{tier.counters.name}-writer", partial(self._write, writer), tier.counters)
        for _ in range(_READERS):
            self._spawn("reader", partial(self._read, reader), tiers[0].counters)
        self._spawn("clears", self._keep_clears, tiers[0].counters)
        if disk:
            disk[1].loaded.wait(_SCAN_WAIT_SECONDS)

    def stop(self, timeout: float) -> None:
        """Writes what it can and returns within `timeout`. The rest waits for the next daemon."""
        if not self._threads or self._stopping.is_set():
            return
        deadline = time.monotonic() + timeout
        self._write_until = deadline - 0.3 * timeout  # The last write needs time to end.
        self._stopping.set()
        self._channel.wake()
        # Closing can wait on a tier too, so it has a thread of its own.
        closer = threading.Thread(target=self._close, name="shmcache-tier-stop", daemon=True)
        closer.start()
        closer.join(max(0.0, deadline - time.monotonic()))
        if closer.is_alive():
            log.warning("a tier did not answer in time; its writes in progress are dropped")

    def _close(self) -> None:
        with self._held:
            for thread in self._threads:
                thread.join()
            self._clears.refresh()

    def _spawn(self, name: str, step: Callable[[], bool], counters: TierCounters) -> None:
        def run() -> None:
            while True:
                busy = _attempt(step, counters)
                if self._stopping.is_set() and not busy:
                    return
                if busy is None:
                    self._stopping.wait(_AFTER_FAULT_SECONDS)

        thread = threading.Thread(target=run, name=f"shmcache-tier-{name}", daemon=True)
        self._threads.append(thread)
        thread.start()

    # Each of these steps returns whether it has work that a stop should wait for.

    def _write(self, writer: Writer) -> bool:
        if self._out_of_time():
            return False
        # Only a ring that was found empty after the stop began is known to stay so.
        stopping = self._stopping.is_set()
        if writer.step(self._out_of_time):
            return True
        self._stopping.wait(_WRITER_IDLE_SECONDS)
        return not stopping

    def _read(self, reader: Reader) -> bool:
        if request := self._channel.next_request(self._stopping.is_set):
            reader.serve(request, self._stopping.is_set)
        return False

    def _keep_clears(self) -> bool:
        self._channel.wait_for_clear(_CLEAR_POLL_SECONDS)
        self._clears.refresh()
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._channel.sweep()
            self._clears.check_disk()
        return False

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._write_until


def _attempt(step: Callable[[], bool], counters: TierCounters) -> bool | None:
    """Runs `step`, and counts a fault instead of raising it: the tiers outlive any of them."""
    try:
        return step()
    except (TierError, ShmCacheError, OSError) as error:
        counters.fail(str(error))
    except Exception as error:
        counters.fail(f"unexpected {type(error).__name__}", trace=True)
    return None


def _remote_tier(url: RemoteUrl, counters: TierCounters) -> RemoteTier:
    from shmcache._tiers.remote.tier import RemoteTier  # Its client is an optional dependency.

    return RemoteTier(url, counters)
