"""Refills a new pool from the disk, with the most recently used prefixes first.

The chunks come in as those of a prefetch do, so clears and deletes hold for them too. But they take
only free room, and count as older than all that the pool has (see src_c/tier/warming.c). Warming
stands still while a client waits for the daemon, or while many stores wait for the disk.
"""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass, field

from shmcache._pool.tier.area import DISK, Count, TierArea
from shmcache._pool.tier.chunks import NO_PARENT
from shmcache._pool.tier.disk_figures import DiskFigures
from shmcache._pool.tier.disk_index import ROOT, Stored
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk import survey
from shmcache._tiers.disk.namespaces import DiskNamespaces
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.reader import Reader, Withdrawn
from shmcache._util.sizes import format_size
from shmcache.errors import PoolBusy, PutRefused, PutResult

log = logging.getLogger(__name__)

# Warming keeps two more records than this under way, which leaves threads for a request's reads.
_THREADS = 2
_KEYS_PER_READ = 64
_REMEMBERED_RECORDS = 16384
_MAX_BACKLOG = 32
_POLL_SECONDS = 0.02
# The pool counts as full after this many refusals. One alone may be of a very large chunk.
_REFUSALS = 8


class _Stopping(Exception):
    """The next daemon goes on from here."""


class _UnaskedCounters(TierCounters):
    """Nobody has asked for what warming reads, so that is no hit."""

    def add(self, count: Count, amount: int) -> None:
        if count != "hits":
            super().add(count, amount)


@dataclass
class _Run:
    """Chunks of which each is the parent of the next."""

    scope: int = 0
    parent: bytes = NO_PARENT
    keys: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # Those of their files.


class Warming:
    def __init__(
        self,
        area: TierArea,
        figures: DiskFigures,
        disk: DiskTier,
        namespaces: DiskNamespaces,
        reader: Reader,
        stopping: threading.Event,
    ) -> None:
        self._area, self._figures, self._namespaces = area, figures, namespaces
        self._reader, self._stopping = reader, stopping
        self._disk = disk.for_background(_THREADS, _UnaskedCounters(area, DISK))
        self._visited: set[bytes] = set()
        self._full_scopes: set[int] = set()
        self._left = self._refusals = 0
        self._is_due = False

    def set_due(self, is_enabled: bool) -> None:
        """Shows whether there is warming to do. A pool is warmed once from each set of drives."""
        drives = self._disk.drives
        self._is_due = is_enabled and not self._figures.is_warm()
        held = sum(drive.store.total_bytes for drive in drives)
        self._figures.set_left_to_warm(max(held, not survey.is_listed(drives)) * self._is_due)

    def run(self) -> None:
        """Returns once the pool is full, the disk has no more, or the daemon stops."""
        if not self._is_due:
            return
        self._is_due = False
        began, before = time.monotonic(), self._figures.warmed_bytes()
        self._left = sum(drive.store.total_bytes for drive in self._disk.drives)
        try:
            self._load_all()
        except _Stopping:
            return
        except BaseException:
            self._figures.set_left_to_warm(0)
            raise
        if loaded := self._figures.warmed_bytes() - before:
            seconds = time.monotonic() - began
            log.info(
                "warmed the pool with %s from the disk in %.1f s", format_size(loaded), seconds
            )
        self._figures.set_warm()

    def _load_all(self) -> None:
        run = _Run()
        for record in survey.newest_first(self._disk.drives):
            if self._stopping.is_set():
                raise _Stopping
            if record.name in self._visited or not self._namespace_of(record.scope):
                continue
            if not (path := self._path_to(record)).keys:
                continue
            # A prefix that was renewed from its end comes one chunk at a time.
            continues = path.scope == run.scope and [path.parent] == run.keys[-1:]
            if continues and len(run.keys) < _KEYS_PER_READ:
                run.keys += path.keys
                run.sizes += path.sizes
                continue
            self._load(run)
            if self._refusals >= _REFUSALS:
                return
            run = path
        self._load(run)

    def _path_to(self, record: Stored) -> _Run:
        """The record, and its ancestors as far as they have not had their turn."""
        if len(self._visited) > _REMEMBERED_RECORDS:
            self._visited = set()  # To visit a chunk again only costs a look at its header.
        path, name = _Run(record.scope), record.name
        while name != ROOT and name not in self._visited:
            self._wait_for_turn()
            self._visited.add(name)
            if not (found := survey.identify(self._disk.drives, name)):
                break
            record, header = found
            path.keys.append(header.key)
            path.sizes.append(record.size)
            path.parent, name = header.parent, record.parent
        path.keys.reverse()
        path.sizes.reverse()
        return path

    def _load(self, run: _Run) -> None:
        """What does not fit, or has lost an ancestor, is left out."""
        left, parent = self._left, run.parent
        self._left -= sum(run.sizes)
        for start in range(0, len(run.keys), _KEYS_PER_READ):
            self._figures.set_left_to_warm(max(left, 1))
            part = slice(start, start + _KEYS_PER_READ)
            keys, sizes = run.keys[part], run.sizes[part]
            if not self._read(run.scope, parent, keys, max(sizes)):
                return
            left, parent = left - sum(sizes), keys[-1]

    def _read(self, scope: int, parent: bytes, keys: list[bytes], file_bytes: int) -> bool:
        """Whether the pool now has all of `keys`."""
        while True:
            self._wait_for_turn()
            if not (namespace := self._namespace_of(scope)):
                return False
            try:
                return self._reader.warm(self._disk, namespace, parent, keys, self._may_go_on)
            except Withdrawn:
                continue
            except PoolBusy:
                return False
            except PutRefused as refusal:
                result = refusal.result
            # A chunk is larger than its compressed file.
            if result == PutResult.QUOTA and not self._figures.has_room(namespace, 2 * file_bytes):
                self._full_scopes.add(scope)
            if result != PutResult.BUSY:
                self._refusals += result == PutResult.FULL
                return False
            # A stopped client holds the writer lock, or a clear has overtaken the read.
            self._stopping.wait(_POLL_SECONDS)

    def _namespace_of(self, scope: int) -> str | None:
        """None if the pool has no room for that namespace."""
        return None if scope in self._full_scopes else self._namespaces.shown.get(scope)

    def _may_go_on(self) -> bool:
        return not self._area.has_requests() and self._area.backlog(DISK) <= _MAX_BACKLOG

    def _wait_for_turn(self) -> None:
        while not self._stopping.is_set():
            self._namespaces.refresh()
            if self._may_go_on():
                return
            self._stopping.wait(_POLL_SECONDS)
        raise _Stopping
