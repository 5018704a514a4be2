"""What the figures of a running pool say is wrong with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shmcache._pool.stats import ClientStats, Stats
from shmcache._util.text import counted

_TOO_SMALL_SHARE = 0.2
_TOO_SMALL_MISSES = 100
_REFUSED_SHARE = 0.1


@dataclass(frozen=True)
class Symptom:
    topic: str
    cause: str
    fix: str


def describe(client: ClientStats) -> str:
    return f"'{client.name}' (pid {client.pid})"


def leak(holders: Iterable[ClientStats]) -> Symptom:
    worst = max(holders, key=lambda client: client.pins)
    return Symptom(
        "leaks",
        f"Pins have timed out. The client {describe(worst)} has the most that are "
        f"unreleased: {worst.pins:,}.",
        "If that figure stays or grows, the client leaks: have it release each pin, as `with` "
        "does. If it is only slow, have it renew, or raise --pin-timeout.",
    )


def _refusals(stats: Stats) -> Iterator[Symptom]:
    limits = {"pool": ("--size", stats.refused.full), "quota": ("--quota", stats.refused.quota)}
    for limit, (flag, refused) in limits.items():
        if refused <= _REFUSED_SHARE * stats.stores:
            continue
        if stats.stores or stats.bytes.writing:
            cause = f"the {limit} is smaller than one prompt's KV, or than what is in use at once"
        else:
            cause = f"the {limit} is smaller than one chunk"
        yield Symptom(
            "room" if limit == "pool" else limit,
            f"{counted(refused, 'store')} found no room: {cause}.",
            f"Raise {flag}. `shmcache size MODEL` shows the bytes of a chunk and of a token.",
        )


def symptoms(stats: Stats) -> Iterator[Symptom]:
    if stats.expired_pins and any(client.pins for client in stats.clients):
        yield leak(stats.clients)
    if failed := [client for client in stats.clients if client.device_failures]:
        others = f" and {counted(len(failed) - 1, 'other')}" if failed[1:] else ""
        yield Symptom(
            "CUDA",
            f"The client {describe(failed[0])}{others} could not register all of the pool with "
            "CUDA, so copies to and from the GPU are slower.",
            "The engine's log has the driver's reason. A smaller pool or huge pages may help.",
        )
    if stats.recently_evicted_misses >= max(_TOO_SMALL_MISSES, _TOO_SMALL_SHARE * stats.misses):
        yield Symptom(
            "size",
            "Many misses are of recently evicted chunks: the pool is too small.",
            "Raise --size, or add --disk. `shmcache replay` shows what each size would give.",
        )
    yield from _refusals(stats)
    keys = stats.size_bytes // stats.min_chunk_bytes
    if stats.chunks >= 0.99 * keys and stats.bytes.free > stats.capacity_bytes // 4:
        yield Symptom(
            "keys",
            "The pool has run out of keys with memory to spare: its chunks are small.",
            "Make the pool anew with a lower --min-chunk, or store larger chunks.",
        )
    for tier in stats.tiers:
        if tier.errors:
            yield Symptom(
                f"{tier.name} tier",
                f"The {tier.name} tier has had {counted(tier.errors, 'error')}.",
                "The daemon's log has the cause. The tier recovers from an outage by itself; "
                "for a wrong URL or password, restart the daemon with the right one.",
            )
