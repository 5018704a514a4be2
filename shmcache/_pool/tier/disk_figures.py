"""What the daemon shows in the pool of its disk: the namespaces there, and how far warming is."""

from __future__ import annotations

import json

from shmcache._pool.mapping import Pool
from shmcache._pool.native import OK, error_for, lib
from shmcache._pool.quotas import apply_by_model
from shmcache._pool.remarks import MODEL, RESTORED
from shmcache._pool.stats_reader import read_descriptions
from shmcache._pool.tier.area import DISK

MAX_NAMESPACES: int = lib.SHMC_MAX_NAMESPACES


class DiskFigures:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def models(self) -> dict[str, str]:
        """The model of each namespace whose description names one."""
        described = read_descriptions(self._pool.handle)
        return {name: fields[MODEL] for name, fields in described if MODEL in fields}

    def show(self, namespace: str, model: str | None, chunks: int, nbytes: int) -> bool:
        """False if the pool lacks the namespace, and has no free slot for it.

        Raises `PoolBusy` if a stopped client keeps the namespace from being added.
        """
        client, fields = self._pool.admin_client, {MODEL: model, RESTORED: "yes"} if model else {}
        description = json.dumps(fields).encode() if fields else b""
        status = lib.shmc_tier_name(client, namespace.encode(), description)
        if status == lib.SHMC_BUSY:
            raise error_for(status)
        if status == OK and fields:
            apply_by_model(client, namespace, fields)
        return bool(
            lib.shmc_tier_set_on_disk(self._pool.handle, namespace.encode(), chunks, nbytes)
        )

    def hide(self, namespace: str | None) -> None:
        """Shows that the disk has nothing of a namespace. None stands for all."""
        if namespace is None:
            lib.shmc_tier_reset_on_disk(self._pool.handle)
        else:
            lib.shmc_tier_set_on_disk(self._pool.handle, namespace.encode(), 0, 0)

    def has_room(self, namespace: str, nbytes: int) -> bool:
        """Whether the pool, and the namespace's quota, have this much free."""
        return bool(lib.shmc_has_room(self._pool.new_client(namespace, "prefetch"), nbytes) == 1)

    def is_warm(self) -> bool:
        """Whether a daemon has finished warming this pool from the drives that it has now."""
        return bool(lib.shmc_note(self._pool.handle, lib.SHMC_NOTE_WARMED_FROM) == self._drives())

    def set_left_to_warm(self, nbytes: int) -> None:
        lib.shmc_set_note(self._pool.handle, lib.SHMC_NOTE_BYTES_TO_WARM, nbytes)

    def set_warm(self) -> None:
        lib.shmc_set_note(self._pool.handle, lib.SHMC_NOTE_WARMED_FROM, self._drives())
        self.set_left_to_warm(0)

    def warmed_bytes(self) -> int:
        return int(lib.shmc_note(self._pool.handle, lib.SHMC_NOTE_WARMED_BYTES))

    def _drives(self) -> int:
        return int(lib.shmc_tier_destination(self._pool.handle, DISK))
