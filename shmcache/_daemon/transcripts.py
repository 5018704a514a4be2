"""The daemon's care of transcripts, which goes on while engines restart or after they have gone."""

from __future__ import annotations

import logging

from shmcache._pool.catalog import Catalog
from shmcache._pool.mapping import Pool
from shmcache._pool.transcripts import Transcripts, announced_namespaces
from shmcache._tiers import TierService
from shmcache._tiers.disk.inventory import Inventory

log = logging.getLogger(__name__)

#: The pool may evict a chunk just before the disk lists it, or while a drive reads its index.
_DISK_SECONDS = 2.0


class TranscriptKeeper:
    """Keeps a catalog of each announced namespace, and marks in it what the disk has."""

    def __init__(self, pool: Pool, tiers: TierService) -> None:
        self._pool, self._tiers = pool, tiers
        self._kept: dict[str, tuple[Catalog, Inventory | None]] = {}

    def step(self) -> None:
        names = list(announced_namespaces(self._pool))
        self._kept = {name: self._kept[name] for name in names if name in self._kept}
        for name in names:
            try:
                self._tend(name)
            except Exception as error:  # Routers can do without this, and the next round retries.
                log.warning("cannot look after the tokens for KV events of %s: %r", name, error)

    def _tend(self, name: str) -> None:
        if name in self._kept:
            catalog, inventory = self._kept.pop(name)
        else:
            catalog = Catalog(Transcripts.unlisted(self._pool, name))
            inventory = self._tiers.inventory(name)
        # This is asked first, so that the survey sees all that was written while it was wanted.
        is_wanted = catalog.transcripts.are_wanted()
        others = [other for other, _ in self._kept.values()]
        changed = catalog.refresh(_DISK_SECONDS if inventory else 0, others)
        if is_wanted:
            _mark(catalog, inventory, changed)
            self._kept[name] = catalog, inventory
        elif catalog.drop_all():
            catalog.transcripts.announce(ends=True)


def _mark(catalog: Catalog, inventory: Inventory | None, changed: set[int]) -> None:
    if inventory:
        marks = inventory.differences(catalog, changed)
    else:  # An earlier daemon may have had a disk.
        marks = ((it, 0) for it in changed if it in catalog.chunks and catalog.chunks[it].on_disk)
    for number, kinds in marks:
        if not catalog.transcripts.set_on_disk(number, kinds):
            break
