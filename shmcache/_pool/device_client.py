"""What the device path asks about a client, given only its handle."""

from __future__ import annotations

from typing import Any

from shmcache._pool.native import OK, lib


def is_open(client: Any) -> bool:
    """Whether the client is neither closed nor left behind by a fork."""
    return bool(lib.shmc_usable(client) == OK)
