"""The daemon's round: clean up in the pool, and log what an operator should know of."""

from __future__ import annotations

import logging
import time
from collections import deque

from shmcache._diagnostics.health import describe, describe_clear
from shmcache._pool import erasure
from shmcache._pool.mapping import Pool
from shmcache._pool.stats import ClientStats, Stats
from shmcache._pool.stats_reader import read_stats
from shmcache.errors import PoolInvalid, PoolNotFound

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.25
_ERASE_SECONDS = 1.0
_QUOTA_SECONDS = 5.0
# While nothing happens in the pool, rounds take this share of a core, but come at least this often.
_IDLE_SHARE, _IDLE_SECONDS = 0.0005, 60.0
# Under --max-age, a chunk is erased at most this share of that age late, or a second if more.
_LATENESS = 0.001
_NAMED_CLIENTS = 3
# A client with this many times fewer pins than the worst one is taken to be busy, not leaking.
_FAR_FEWER = 10
_SAMPLES = 16


def stats_without_fields(pool: Pool) -> Stats:
    """Stats without the namespaces' fields, which could take the daemon past its memory."""
    return read_stats(pool.handle, pool.name, with_fields=False)


class LeakWatch:
    """Tells a client that leaks pins from one that is busy: its count never returns to zero."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[int, int]]] = deque(maxlen=_SAMPLES)

    def sample(self, stats: Stats, now: float) -> None:
        """Keeps samples that span about one pin timeout."""
        spacing = stats.pin_timeout_seconds / _SAMPLES
        if not self._samples or now - self._samples[-1][0] >= spacing:
            self._samples.append((now, {c.id: c.pins for c in stats.clients if c.pins}))

    def suspects(self, stats: Stats) -> list[ClientStats]:
        """The clients that have held pins for the longest, the worst first."""
        suspects = [client for client in stats.clients if client.pins]
        for _, pins in reversed(self._samples):
            if not (longer := [client for client in suspects if client.id in pins]):
                break
            suspects = longer
        worst = sorted(suspects, key=lambda client: -client.pins)[:_NAMED_CLIENTS]
        return [client for client in worst if client.pins * _FAR_FEWER >= worst[0].pins]


class ClearLog:
    """Logs each clear once, from the records that the pool keeps of the last few."""

    def __init__(self, stats: Stats) -> None:
        self._logged = self._begun = stats.clears

    def follow(self, stats: Stats) -> None:
        records = {clear.serial: clear for clear in stats.recent_clears}
        # A clear that began in this round may still be writing its record, so it gets one more.
        last = max([self._begun, *records])
        fresh = [clear for serial, clear in records.items() if serial > self._logged]
        if (lost := last - self._logged - len(fresh)) > 0:
            log.warning("clears that came too fast for the pool to record who asked: %d", lost)
        for clear in fresh:
            log.warning("%s", describe_clear(clear))
        self._logged, self._begun = last, stats.clears


class Maintenance:
    """Clients do the same clean-up under pressure. This makes it prompt, and says who leaks."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._leaks = LeakWatch()
        self._last = stats_without_fields(pool)
        self._orphaned = False
        self._activity: int | None = None
        self._round_due = self._quotas_due = self._scrub_due = 0.0
        self._scrubbed: tuple[int, int] | None = None
        self._erasure: erasure.ErasurePass | None = None
        self._clears = ClearLog(self._last)

    def step(self) -> None:
        """One round. Raises once there is nothing left to look after."""
        self._watch_file()
        activity, held = self._pool.activity(), self._last.bytes
        is_idle = activity == self._activity and not (held.pinned or held.writing or self._orphaned)
        if is_idle and time.monotonic() < self._round_due:
            return
        began, self._activity = time.thread_time(), activity
        self._round()
        pause = min((time.thread_time() - began) / _IDLE_SHARE, _IDLE_SECONDS)
        if max_age := self._last.max_age_seconds:
            lateness = max(max_age * _LATENESS, 1.0)
            pause = min(pause, lateness / 2)
            self._scrub(lateness)
        self._round_due = time.monotonic() + pause

    def _scrub(self, every: float) -> None:
        """Has the bytes of evicted chunks erased, since they have an age too."""
        contents = self._last.stores, self._last.chunks
        if contents != self._scrubbed and time.monotonic() >= self._scrub_due:
            self._scrubbed, self._scrub_due = contents, time.monotonic() + every
            erasure.request(self._pool.handle)

    def _round(self) -> None:
        if not self._pool.sweep(_SWEEP_SECONDS):
            self._activity = None
            log.warning(
                "a client holds the writer lock and is not letting go, so stores are refused; "
                "look for one that is stopped, and resume or kill it"
            )
        stats = stats_without_fields(self._pool)
        self._report(self._last, stats)
        self._clears.follow(stats)
        self._leaks.sample(stats, time.monotonic())
        self._last = stats
        # Clients apply a quota by their model themselves. This covers those that could not.
        if stats.quotas and time.monotonic() >= self._quotas_due:
            self._quotas_due = time.monotonic() + _QUOTA_SECONDS
            self._pool.apply_quotas()
        if self._orphaned and not stats.clients:
            raise PoolNotFound(
                f"{self._pool.location.path} was removed or replaced, and the old pool has no "
                "client left.\n  Its memory is freed now. Start the daemon again for a new pool."
            )

    def erase(self) -> bool:
        """Zeroes what was cleared or deleted, for a second at most. True if it has more to do."""
        if self._erasure is None and erasure.is_due(self._pool.handle):
            self._erasure = erasure.ErasurePass(self._pool.handle, self._pool.admin_client)
        try:
            if self._erasure is not None and self._erasure.run(_ERASE_SECONDS):
                self._erasure = None
        except PoolInvalid as error:
            log.error("cannot erase what was cleared or deleted: %s", str(error))
            self._erasure = None
        return self._erasure is not None

    def _watch_file(self) -> None:
        location = self._pool.location
        file = location.look()
        if self._pool.replaced():
            if not self._orphaned:
                log.error(
                    "%s was %s; the old pool lasts until its clients have gone. If nobody meant "
                    "to, see `shmcache doctor` on logind's RemoveIPC",
                    location.path,
                    "replaced" if file else "removed",
                )
            self._orphaned = True
        elif file and file.st_size < self._pool.size:  # to touch it now would be SIGBUS
            raise PoolInvalid(
                f"{location.path} was cut short by another program.\n"
                f"  Remove it and start again: shmcache destroy {location.flag}"
            )

    def _report(self, before: Stats, after: Stats) -> None:
        if dead := after.dead_clients - before.dead_clients:
            log.warning("cleaned up after clients that died without closing: %d", dead)
        if expired := after.expired_pins - before.expired_pins:
            suspects = self._leaks.suspects(after)
            for client in suspects:
                log.warning(
                    "pins timed out: %d; client %s leaks them, with %d unreleased",
                    expired,
                    describe(client),
                    client.pins,
                )
            if not suspects:
                log.warning("pins timed out: %d; their holder has let go or gone", expired)
        if refused := after.refused.full - before.refused.full:
            log.warning("stores refused for lack of room that may be evicted: %d", refused)
        failures = {client.id: client.device_failures for client in before.clients}
        for client in after.clients:
            if client.device_failures > failures.get(client.id, 0):
                log.warning(
                    "client %s could not register the pool with CUDA, so its copies are slower",
                    describe(client),
                )
