"""The daemon's threads for the tiers."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from shmcache._pool.mapping import Pool
from shmcache._pool.tier.area import DISK, REMOTE, TierArea
from shmcache._pool.tier.chunks import Chunks
from shmcache._pool.tier.disk_figures import DiskFigures
from shmcache._tiers.base import Tier
from shmcache._tiers.compression import Compression
from shmcache._tiers.config import TierConfig
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.first_calls import ask_each, no_answer_from
from shmcache._tiers.disk.folder import DiskFolder, FolderInUse
from shmcache._tiers.disk.inventory import Inventory
from shmcache._tiers.disk.namespaces import DiskNamespaces
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.hits import Hits
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.reader import Reader
from shmcache._tiers.record import TierError
from shmcache._tiers.remote.owed import OwedRemovals
from shmcache._tiers.remote.tier import RemoteTier
from shmcache._tiers.server_sync import ServerSync
from shmcache._tiers.warming import Warming
from shmcache._tiers.writer import Writer
from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

_READERS = {DISK: 4, REMOTE: 8}  # For each of the tier's devices.
# A writer polls for a second after its last work, so that stores need no system call to wake it.
_WRITER_IDLE_SECONDS, _WRITER_POLLS = 0.02, 50
_WRITER_SLEEP_SECONDS = 0.5
_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 1.0
_HEALTH_SECONDS = 1.0
_KEEPER_SECONDS = 5.0
_AFTER_FAULT_SECONDS = 0.2
# The start waits this long for the drives to take writes, and this long for their listings.
_LOAD_SECONDS, _LIST_SECONDS = 5.0, 1.0

# One pass of a thread's loop. It returns True if it has work that a stop should wait for.
Step = Callable[[], "bool | None"]


class TierService:
    """Runs the tiers of `config` for `pool`. With none configured, it only switches them off."""

    def __init__(self, pool: Pool, config: TierConfig) -> None:
        self._pool = pool
        self._config = config
        self._area = TierArea(pool)
        self._sync: ServerSync | None = None
        self._disk: DiskTier | None = None
        self._threads: list[threading.Thread] = []
        self._held = contextlib.ExitStack()
        self._wakers: list[Callable[[], None]] = []
        self._stopping = threading.Event()
        self._write_until = math.inf
        self._next_sweep = 0.0

    def start(self) -> None:
        """Raises `ShmCacheError` if a tier cannot be set up. A server that is down is no error."""
        config, area = self._config, self._area
        config.check()
        if not config.drives and config.url is None:
            if area.is_enabled(REMOTE):
                # This stamps the pending clears, so that a later daemon sends them to the server.
                Clears(area, None, None)
            area.switch_on({})
            return
        with contextlib.ExitStack() as held:
            chunks = held.enter_context(contextlib.closing(Chunks(self._pool)))
            disk, remote = self._open_disk(held), None
            self._disk = disk
            self._clears = self._open_clears(disk)
            if config.url is not None:
                owed = OwedRemovals(area.owed_removals())
                remote = RemoteTier(
                    config.url, TierCounters(area, REMOTE), config.senders, owed, area.max_age()
                )
                held.callback(remote.close)
                self._sync = ServerSync(self._clears, remote)
                held.callback(self._sync.close)
                _attempt(remote.topology.check, remote.counters)
                remote.topology.require_new_enough()
                _attempt(self._sync.exchange, remote.counters)
                _attempt(remote.check_health, remote.counters)
            self._clears.save()
            self._clears.end_start_up()
            tiers: list[Tier] = [tier for tier in (disk, remote) if tier]
            area.switch_on(self._destinations(disk), config.drives)
            self._held = held.pop_all()
        self._spawn_all(chunks, tiers, remote)
        if disk:
            self._start_drives(disk)
        self._spawn_writers(chunks, tiers)

    def inventory(self, namespace: str) -> Inventory | None:
        """What tells which of a namespace's chunks the disk has. None if there is no disk."""
        if self._disk is None:
            return None
        return Inventory(self._disk, partial(self._clears.keyspace, namespace, DISK))

    def _destinations(self, disk: DiskTier | None) -> dict[int, str]:
        destinations = {}
        if disk:
            destinations[DISK] = " ".join(sorted(d.folder.records.name for d in disk.drives))
        if url := self._config.url:
            destinations[REMOTE] = f"{url} {url.prefix}"
        return destinations

    def _open_disk(self, held: contextlib.ExitStack) -> DiskTier | None:
        """A drive that cannot be opened is left out, unless that leaves none."""
        config, counters = self._config, TierCounters(self._area, DISK)
        drives, problems = [], []
        for path, opening in ask_each(config.drives, self._open_folder).items():
            if not opening.done():
                opening.add_done_callback(_close_unused)
                problems.append(ShmCacheError(no_answer_from(path)))
                continue
            try:
                drive = Drive(
                    opening.result(),
                    config.drives[path],
                    config.drive_threads,
                    counters,
                    self._area.max_age(),
                )
            except ShmCacheError as error:
                problems.append(error)
                continue
            held.callback(drive.close)
            drives.append(drive)
            if drive.folder.was_damaged:
                counters.fail(f"{path}/marks is lost or damaged; starting empty")
        for problem in problems:
            if isinstance(problem, FolderInUse):
                raise problem
        if problems and not drives:
            raise problems[0]
        for error_of_drive in problems:
            log.error("disk tier: going on without one drive: %s", error_of_drive)
            counters.add("errors", 1)
        return (
            DiskTier(drives, config.drive_threads, counters, is_whole=not problems)
            if drives
            else None
        )

    def _open_folder(self, path: Path) -> DiskFolder:
        self._config.check_drive(path)
        return DiskFolder(path)

    def _start_drives(self, disk: DiskTier) -> None:
        began = time.monotonic()
        for drive in disk.drives:
            self._spawn("disk-keeper", partial(self._tend, disk, drive), disk.counters)
            self._wakers.append(drive.store.has_work.set)
        for drive in disk.drives:
            drive.store.loaded.wait(began + _LOAD_SECONDS - time.monotonic())
            drive.store.listed.wait(began + _LIST_SECONDS - time.monotonic())
        disk.publish_size()
        self._start_survey(disk).wait(began + _LIST_SECONDS - time.monotonic())

    def _start_survey(self, disk: DiskTier) -> threading.Event:
        """Starts to show the disk's namespaces, and to warm. The event is set once they show."""
        figures = DiskFigures(self._pool)
        namespaces = DiskNamespaces(self._area, figures, disk.drives)
        warming = Warming(self._area, figures, disk, namespaces, self._reader, self._stopping)
        warming.set_due(self._config.warm)

        def step() -> bool:
            namespaces.refresh()
            if is_counted := namespaces.counted.is_set():
                warming.run()
            if self._stopping.wait(_SWEEP_SECONDS if is_counted else _POLL_SECONDS):
                namespaces.save_models()
                return False
            return True

        self._spawn("disk-survey", step, disk.counters)
        return namespaces.counted

    def _open_clears(self, disk: DiskTier | None) -> Clears:
        try:
            return Clears(self._area, disk, self._config.url)
        except OSError as error:
            raise ShmCacheError(
                f"cannot read the clears in {error.filename}: {error.strerror}."
            ) from None

    def _spawn_all(self, chunks: Chunks, tiers: list[Tier], remote: RemoteTier | None) -> None:
        area, clears, sync = self._area, self._clears, self._sync
        self._hits = Hits(chunks)
        self._reader = reader = Reader(area, chunks, clears, sync, tiers, self._stopping.is_set)
        for tier in tiers:
            counters = tier.counters
            for _ in range(_READERS[counters.tier] * tier.lanes):
                self._spawn(f"{counters.name}-reader", partial(reader.serve, tier), counters)
        self._spawn("dispatcher", reader.dispatch, tiers[0].counters)
        self._spawn("clears", self._keep_clears, tiers[0].counters)
        if remote and sync:
            self._spawn("server-sync", sync.step, remote.counters)
            self._spawn("server-eraser", partial(sync.erase, self._stopping), remote.counters)
            self._spawn("server-health", partial(self._check_health, remote), remote.counters)

    def _spawn_writers(self, chunks: Chunks, tiers: list[Tier]) -> None:
        modes = {DISK: self._config.disk_compression, REMOTE: self._config.remote_compression}
        for tier in tiers:
            counters = tier.counters
            compression = Compression(modes[counters.tier], self._config.cores)
            writer = Writer(self._area, chunks, self._clears, self._hits, tier, compression)
            self._spawn(f"{counters.name}-writer", partial(self._write, writer, tier), counters)

    def stop(self, timeout: float) -> None:
        """Writes what it can and returns within `timeout`. The rest waits for the next daemon."""
        if not self._threads or self._stopping.is_set():
            return
        deadline = time.monotonic() + timeout
        self._write_until = deadline - 0.3 * timeout  # The last write needs time to end.
        self._hits.scan_soon()
        self._stopping.set()
        self._area.wake()
        self._reader.wake()
        for wake in self._wakers:
            wake()
        if self._sync:
            self._sync.wake()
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
            self._clears.take_pending()
            self._clears.save()
            if self._sync:
                self._sync.exchange()
                self._clears.save()

    def _spawn(self, name: str, step: Step, counters: TierCounters) -> None:
        thread = threading.Thread(
            target=self._loop, args=(step, counters), name=f"shmcache-tier-{name}", daemon=True
        )
        self._threads.append(thread)
        thread.start()

    def _loop(self, step: Step, counters: TierCounters) -> None:
        while True:
            busy = _attempt(step, counters)
            if self._stopping.is_set() and not busy:
                return
            if busy is None:
                self._stopping.wait(_AFTER_FAULT_SECONDS)

    def _write(self, writer: Writer, tier: Tier) -> bool:
        if self._out_of_time():
            return False
        # Only a ring that was found empty after the stop began is known to stay so.
        stopping = self._stopping.is_set()
        if writer.step(self._out_of_time):
            return True
        if not tier.writable:
            self._stopping.wait(_POLL_SECONDS)
        elif writer.idle_steps < _WRITER_POLLS or self._stopping.is_set():
            self._stopping.wait(_WRITER_IDLE_SECONDS)
        else:
            self._area.wait_for_commits(tier.counters.tier, _WRITER_SLEEP_SECONDS)
        return not stopping

    def _tend(self, disk: DiskTier, drive: Drive) -> bool:
        stopping = self._stopping.is_set()  # One more step must follow the stop's beginning.
        if disk.tend(drive):
            # A stop waits for the removal of cleared files, but not for the listing.
            return drive.store.listed.is_set() and not self._out_of_time()
        if not self._stopping.is_set():
            drive.store.has_work.wait(min(_KEEPER_SECONDS, drive.store.seconds_until_due()))
        return not stopping

    def _keep_clears(self) -> None:
        clears, sync = self._clears, self._sync
        self._area.wait_for_clear(sync.poll_seconds() if sync else _SWEEP_SECONDS)
        clears.take_pending()
        count, everywhere = clears.taken, True
        if sync:
            sync.poll()
            count, everywhere = sync.settled()
            self._area.set_erase_backlog(REMOTE, sync.erase_backlog())
        reached = {DISK: clears.save(), REMOTE: everywhere}
        if disk := self._disk:
            self._area.set_erase_backlog(DISK, disk.is_erasing(has_clears=clears.has_any()))
        self._area.settle_clears(count, unreached=[tier for tier in reached if not reached[tier]])
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._area.free_dead_clients_slots()
            clears.retire_tenants()
            clears.check_disk()
            if disk:
                disk.deletes.forget_if_done()

    def _check_health(self, remote: RemoteTier) -> None:
        if not self._stopping.wait(_HEALTH_SECONDS if remote.available else _POLL_SECONDS):
            remote.check_health()

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._write_until


def _close_unused(opening: Future[DiskFolder]) -> None:
    if opening.exception() is None:
        opening.result().close()


def _attempt(step: Step, counters: TierCounters) -> bool | None:
    """Runs `step`. A fault is counted and gives None, because the tiers outlive any of them."""
    try:
        return bool(step())
    except Exception as error:
        expected = isinstance(error, TierError | ShmCacheError | OSError)
        cause = str(error) if expected else f"unexpected {type(error).__name__}"
        counters.fail(cause, trace=not expected)
        # The frames may hold views of a reservation, whose bytes stay taken while they do.
        traceback.clear_frames(error.__traceback__)
    return None
