"""What the figures of a running pool say is wrong with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shmcache._pool.remarks import WARNING
from shmcache._pool.stats import ClearStats, ClientStats, Stats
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


def describe_clear(clear: ClearStats) -> str:
    what = "every namespace" if clear.namespace is None else f"the namespace '{clear.namespace}'"
    what = f"the tenant {clear.tenant}" if clear.tenant else what
    why = f": {clear.reason}" if clear.reason else ""
    return f"client '{clear.client}' (pid {clear.pid}) cleared {what}{why}"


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


def _some(clients: Sequence[ClientStats]) -> str:
    others = f" and {counted(len(clients) - 1, 'other')}" if clients[1:] else ""
    return f"The client {describe(clients[0])}{others}"


def _devices(clients: Sequence[ClientStats]) -> Iterator[Symptom]:
    if failed := [client for client in clients if client.device_failures]:
        yield Symptom(
            "CUDA",
            f"{_some(failed)} could not register all of the pool with CUDA, so copies to and from "
            "the GPU are slower.",
            "The engine's log has the reason. If GPU memory is short, lower vLLM's "
            "--gpu-memory-utilization and set SHMCACHE_REGISTRATION_MEMORY, as the log says.",
        )
    if slow := [client for client in clients if client.copy_method == "torch"]:
        yield Symptom(
            "GPU copies",
            f"{_some(slow)} copies KV with torch's portable operations, which is the slowest way.",
            "The engine's log says why each faster method was rejected, unless its copy_method "
            "asks for this one. `shmcache doctor --gpu` tries them all.",
        )
    if unable := [client for client in clients if client.copy_method == "none"]:
        yield Symptom(
            "GPU copies",
            f"{_some(unable)} found no working way to copy KV to and from the GPU, so nothing is "
            "loaded or saved there.",
            "The engine's log says why each method was rejected. So does `shmcache doctor --gpu`.",
        )


def _namespaces(stats: Stats) -> Iterator[Symptom]:
    attached = {client.namespace for client in stats.clients}
    for namespace in stats.namespaces:
        if namespace.name in attached and (warning := namespace.fields.get(WARNING)):
            fix = "The engine's log has the details."
            yield Symptom("sharing", f"In the namespace '{namespace.name}': {warning}", fix)
    # An engine's worker has no namespace before its first copy, but has said how it copies.
    if unnamed := [it for it in stats.clients if not it.namespace and not it.copy_method]:
        yield Symptom(
            "sharing",
            f"{_some(unnamed)} has no namespace, as its engine is still hashing the weights or "
            "cannot use the pool.",
            "Wait for the hash. An engine that cannot use the pool says why in its log.",
        )
    for quota in stats.quotas:
        if not quota.namespaces:
            yield Symptom(
                "quota",
                f"The quota '{quota.pattern}' matches no namespace, so it limits nothing yet.",
                "A glob must match a whole name, as in 'NAME/*'. `shmcache stats` lists the names.",
            )


def symptoms(stats: Stats) -> Iterator[Symptom]:
    if stats.expired_pins and any(client.pins for client in stats.clients):
        yield leak(stats.clients)
    yield from _devices(stats.clients)
    if stats.recently_evicted_misses >= max(_TOO_SMALL_MISSES, _TOO_SMALL_SHARE * stats.misses):
        yield Symptom(
            "size",
            "Many misses are of recently evicted chunks: the pool is too small.",
            "Raise --size, or add --disk. `shmcache replay` shows what each size would give.",
        )
    yield from _refusals(stats)
    yield from _namespaces(stats)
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
