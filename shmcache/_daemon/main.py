"""The daemon from start to exit."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shmcache._daemon import process
from shmcache._daemon.adoption import require_room_for_tiers, take_pool
from shmcache._daemon.log import FoldingHandler, LineWriter
from shmcache._daemon.maintenance import Maintenance, stats_without_fields
from shmcache._daemon.progress import AllocationProgress
from shmcache._daemon.transcripts import TranscriptKeeper
from shmcache._pool import limits
from shmcache._pool.creation import PoolConfig
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.tenants import Tenancy
from shmcache._tiers import TierConfig, TierService
from shmcache._util import procfs
from shmcache._util.sizes import format_size
from shmcache._util.text import printable
from shmcache.errors import PoolBusy

log = logging.getLogger(__name__)

_TIER_STOP_SECONDS = 1.2
_FLUSH_SECONDS = 0.1
_STUCK_SECONDS = 60.0


@dataclass(frozen=True)
class Settings:
    location: Location
    pool_config: PoolConfig
    quotas: Mapping[str, int]
    tiers: TierConfig
    metrics: tuple[str, int] | None
    remove: bool
    log_level: str
    tenancy: Tenancy


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        process.plug_closed_streams()
        self._stdout, self._stderr = LineWriter(1), LineWriter(2)
        self._log = FoldingHandler(self._stderr)
        self._pool: Pool | None = None  # only once this process is its daemon
        self._tiers: TierService | None = None
        self._maintenance: Maintenance | None = None
        self._made, self._origin = False, ""
        self._last_round = time.monotonic()

    def run(self) -> None:
        """Returns after a signal, and raises if it cannot start or has lost its pool."""
        logging.basicConfig(handlers=[self._log], level=logging.WARNING, force=True)
        logging.getLogger("shmcache").setLevel(self._settings.log_level.upper())
        logging.captureWarnings(True)
        failed = True
        try:
            process.stop_on_signals()
            self._maintain(self._start())
        except process.Stopped as signal:
            failed = False
            log.info("stopping on %s", str(signal))
        finally:
            process.begin_exit(status=int(failed))
            try:
                self._finish(failed)
            except BaseException:
                process.begin_exit(status=1)
                raise

    def _start(self) -> Maintenance:
        settings = self._settings
        settings.tiers.check()
        # The server starts first, so that probes are answered during a long allocation, and so
        # that a port which is taken fails before any memory is allocated.
        url = self._serve(settings.metrics) if settings.metrics else None
        pool = self._take_pool()
        with settings.location.open() as fd:
            settings.location.share(fd[0], settings.pool_config.group)
        pool.set_pin_timeout(settings.pool_config.pin_timeout_ms / 1000)
        self._set_quotas(pool)
        pool.set_tenancy(settings.tenancy)
        self._tiers = TierService(pool, settings.tiers)
        self._tiers.start()
        self._last_round = time.monotonic()
        self._maintenance = Maintenance(pool)
        self._announce(pool, url)
        return self._maintenance

    def _serve(self, address: tuple[str, int]) -> str:
        from shmcache._daemon.metrics import PoolCollector
        from shmcache._daemon.server import MetricsServer

        collector = PoolCollector(lambda: stats_without_fields(self._pool) if self._pool else None)
        probes = {"/livez": self._why_not_live, "/readyz": self._why_not_ready}
        url = MetricsServer(address, collector, probes).url
        log.info("serving metrics at %s", url)
        return url

    def _take_pool(self) -> Pool:
        settings = self._settings
        private = limits.DAEMON_BYTES + settings.tiers.memory_bytes
        in_files = settings.tiers.memory_in_files()
        pool_config = replace(
            settings.pool_config, private_bytes=private, private_in_files=in_files
        )
        terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
        progress = AllocationProgress(settings.location.path, self._stderr if terminal else None)
        pool, self._made, self._origin = take_pool(settings.location, pool_config, progress)
        self._pool = pool
        if not self._made:
            require_room_for_tiers(pool, settings.tiers.memory_bytes, in_files)
        return pool

    def _set_quotas(self, pool: Pool) -> None:
        """Set the quotas, which takes the writer lock.

        If there are none to set or to remove, a stopped client that holds that lock must not keep
        the daemon from starting.
        """
        quotas = self._settings.quotas
        if quotas or any(
            namespace.quota_bytes for namespace in stats_without_fields(pool).namespaces
        ):
            pool.set_quotas(quotas)
        else:
            with contextlib.suppress(PoolBusy):
                pool.set_quotas(quotas)

    def _announce(self, pool: Pool, url: str | None) -> None:
        stats = stats_without_fields(pool)
        mount = procfs.mount_of(pool.location.directory)
        if mount and mount.kind not in ("tmpfs", "hugetlbfs"):
            log.warning(
                "%s is on %s, not a tmpfs: the kernel will write the pool to disk, which is slow",
                pool.location.path,
                mount.kind,
            )
        elif (
            self._settings.pool_config.huge_pages and stats.huge_page_bytes < stats.size_bytes // 2
        ):
            cost = format_size(limits.page_tables(stats.size_bytes - stats.huge_page_bytes))
            log.warning("few huge pages: each client pays up to %s of page tables", cost)
        if self._made and procfs.may_swap(pool.location.directory):
            log.warning("the kernel may swap the pool out, which stalls loads. %s", limits.SWAP_FIX)
        line = (
            f"ready: pool '{pool.name}' at {pool.location.path}, {format_size(pool.size)}, "
            f"{stats.huge_page_bytes / pool.size:.0%} in huge pages, {self._origin}"
        )
        self._stderr.show("")
        self._stderr.flush(_FLUSH_SECONDS)
        self._stdout.write(printable(line + (f", metrics at {url}" if url else "")))
        process.notify_ready()

    def _maintain(self, maintenance: Maintenance) -> None:
        assert self._pool is not None and self._tiers is not None
        transcripts = TranscriptKeeper(self._pool, self._tiers)
        while True:
            began = time.monotonic()
            maintenance.step()
            transcripts.step()
            is_erasing = maintenance.erase()
            self._log.report_repeats()
            self._last_round = time.monotonic()
            log.debug("a round of maintenance took %.1f ms", (self._last_round - began) * 1000)
            # A larger pool has longer rounds, so it gets fewer.
            if not is_erasing:
                process.pause(min(max(10 * (self._last_round - began), 0.25), 2.0))

    def _why_not_live(self) -> str | None:
        idle = time.monotonic() - self._last_round
        return (
            f"no maintenance for {idle:.0f} s"
            if self._maintenance and idle > _STUCK_SECONDS
            else None
        )

    def _why_not_ready(self) -> str | None:
        if self._pool is None or self._maintenance is None:
            return "starting"
        if self._pool.replaced():
            return "the pool's file was removed or replaced"
        return self._why_not_live()

    def _finish(self, failed: bool) -> None:
        try:
            if self._pool and not self._pool.replaced():
                self._leave(self._pool, started=self._maintenance is not None or not failed)
        finally:
            if self._tiers:
                self._tiers.stop(_TIER_STOP_SECONDS)
            self._log.report_repeats(everything=True)
            self._stderr.show("")
            self._stderr.flush(_FLUSH_SECONDS)
            self._stdout.flush(_FLUSH_SECONDS)

    def _leave(self, pool: Pool, started: bool) -> None:
        if not started:  # things are left as they were found
            if self._made:
                pool.remove()
        elif self._settings.remove:
            pool.remove()
            self._stdout.write(printable(f"removed the pool '{pool.name}'"))
        else:
            kept = f"kept the pool '{pool.name}' and its {format_size(pool.size)}"
            self._stdout.write(
                printable(f"{kept}; to free it: shmcache destroy {pool.location.flag}")
            )
