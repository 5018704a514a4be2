"""What `_transfer` needs of a `Cache`, to copy paged KV to and from its chunks."""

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
from shmcache._pool.prefix_usage import Usage
from shmcache._pool.reports import note_device
from shmcache._pool.values import Batch, Spans

__all__ = [
    "PrefixStore",
    "address_of",
    "begin_store",
    "registered",
    "report_method",
    "store_values",
]


def registered(
    cache: Cache, gpu: Gpu, method: str, *, wait: bool = False
) -> AbstractContextManager[HostRange]:
    """The pool's memory, for the time of a copy. See `registration.registered`."""
    return registration.registered(cache._pool, cache._client, gpu, method, wait=wait)


def report_method(cache: Cache, method: str) -> None:
    """Show in `stats` how a client that registers nothing copies its KV."""
    note_device(cache._client, 0, 0, method)


def begin_store(
    cache: Cache, keys: Sequence[bytes], start: int, epoch: int, usage: Usage
) -> PrefixStore:
    packed = pack_keys(keys)
    return PrefixStore(cache._pool, cache._client, packed, start=start, epoch=epoch, usage=usage)


def store_values(store: PrefixStore, values: Sequence[Spans]) -> int:
    """Copy values in host memory into the store. Returns how many leading keys it then has."""
    return store.copy(Batch(values, writable=False))


def address_of(pin: Pin) -> int:
    return pin._address
