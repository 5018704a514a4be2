"""What copying KV to and from a GPU needs of a `Cache`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from shmcache._client.cache import Cache
from shmcache._device import registration
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import HostRange
from shmcache._pool.chunk import Pin
from shmcache._pool.keys import pack_keys
from shmcache._pool.prefix_store import PrefixStore
from shmcache._pool.reports import note_device


def registered(
    cache: Cache, gpu: Gpu, method: str, *, wait: bool = False
) -> AbstractContextManager[HostRange]:
    """The pool's memory, for the time of a copy. See `registration.registered`."""
    return registration.registered(cache._pool, cache._client, gpu, method, wait=wait)


def report_method(cache: Cache, method: str) -> None:
    """Show in `stats` how a client that registers nothing copies its KV."""
    note_device(cache._client, 0, 0, method)


def begin_store(cache: Cache, keys: Sequence[bytes], start: int, epoch: int | None) -> PrefixStore:
    return PrefixStore(cache._pool, cache._client, pack_keys(keys), start=start, epoch=epoch)


def address_of(pin: Pin) -> int:
    return pin._address
