"""`Stats` as Prometheus metrics. Each scrape reads the pool, so the two cannot disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shmcache._pool.stats import Stats, TokenStats
from shmcache._util.text import printable

_SAVED = "An estimate of the prefill time that hits saved, at each engine's measured speed."
# Each row is a field of the record, the metric's name, and its help. `_total` marks a counter.
_POOL = (
    ("size_bytes", "size_bytes", "The size of the pool's file."),
    ("metadata_bytes", "metadata_bytes", "The part of the file that holds no chunks."),
    ("capacity_bytes", "capacity_bytes", "The part of the file that can hold chunks."),
    ("huge_page_bytes", "huge_page_bytes", "The part of the file that is in huge pages."),
    ("chunks", "chunks", "Chunks in the pool."),
    ("unerased_bytes", "unerased_bytes", "Bytes that may still hold cleared or deleted values."),
    ("retained_bytes", "retained_bytes", "Bytes of chunks that are retained."),
    ("tenant_count", "tenants", "Tenants that hold chunks."),
    ("tenant_quota_bytes", "tenant_quota_bytes", "The quota of each tenant, if there is one."),
    ("expired_chunks", "expired_chunks_total", "Chunks dropped for their age."),
    ("stores", "stores_total", "Chunks stored."),
    ("evictions", "evictions_total", "Chunks evicted."),
    ("expired_pins", "expired_pins_total", "Pins that timed out."),
    ("clears", "clears_total", "Clears that clients asked for."),
    ("dead_clients", "dead_clients_total", "Clients that died without closing."),
    (
        "recently_evicted_misses",
        "recently_evicted_misses_total",
        "Misses of chunks that a larger pool would have kept.",
    ),
    ("estimated_seconds_saved", "estimated_prefill_saved_seconds_total", _SAVED),
)
_NAMESPACE = (
    ("chunks", "namespace_chunks", "Chunks of a namespace."),
    ("bytes", "namespace_bytes", "Bytes of a namespace."),
    ("quota_bytes", "namespace_quota_bytes", "The quota of a namespace that has one."),
    ("disk_chunks", "namespace_disk_chunks", "Chunks of a namespace in the disk tier."),
    ("disk_bytes", "namespace_disk_bytes", "Bytes of a namespace in the disk tier."),
    ("hits", "namespace_hits_total", "Keys found in a namespace."),
    ("misses", "namespace_misses_total", "Keys not found in a namespace."),
    ("estimated_seconds_saved", "namespace_estimated_prefill_saved_seconds_total", _SAVED),
)
_TENANT = (
    ("chunks", "tenant_chunks", "Chunks of one of the largest tenants."),
    ("bytes", "tenant_bytes", "Bytes of one of the largest tenants."),
    ("retained_bytes", "tenant_retained_bytes", "How many of those bytes are retained."),
    ("hits", "tenant_hits_total", "Keys that such a tenant's lookups found."),
    ("misses", "tenant_misses_total", "Keys that such a tenant's lookups did not find."),
)
_CLIENT = (
    ("pins", "client_pins", "Pins taken and not released, timed out or not."),
    ("writing_bytes", "client_writing_bytes", "Bytes reserved and not committed."),
    ("device_registered_bytes", "client_device_registered_bytes", "Bytes registered with CUDA."),
    ("device_failures", "client_device_failures", "Failures to register the pool with CUDA."),
)
_SLAB = (
    ("chunks", "slab_chunks", "Chunks of one size; 0 stands for mixed sizes."),
    ("bytes", "slab_bytes", "Bytes in chunks of one size."),
)
_TIER = (
    ("hits", "tier_hits_total", "Chunks that a tier gave back."),
    ("misses", "tier_misses_total", "Chunks that a tier lacked."),
    ("read_bytes", "tier_read_bytes_total", "Bytes read from a tier."),
    ("written_bytes", "tier_written_bytes_total", "Bytes written to a tier."),
    ("stored_bytes", "tier_stored_bytes", "Bytes that a tier holds, where that is known."),
    ("backlog", "tier_backlog_chunks", "Chunks waiting to be written to a tier."),
    ("skipped", "tier_skipped_total", "Chunks not written because a tier fell behind."),
    ("erase_backlog", "tier_erase_backlog", "Clears and deletes that a tier has yet to erase."),
    ("warmed_bytes", "tier_warmed_bytes_total", "Bytes that warming has loaded from a tier."),
    ("warming_bytes", "tier_warming_bytes", "About how many more bytes warming will load."),
    ("errors", "tier_errors_total", "Failed operations of a tier."),
)
_AGE_BOUNDS = [2**power for power in range(21)]  # up to 12 days

Rows = Iterable[tuple[tuple[Any, ...], float | None]]


class PoolCollector(Collector):
    """Reports the stats that `read` gives, which are None while there is no pool yet."""

    def __init__(self, read: Callable[[], Stats | None]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        if stats := self._read():
            yield from metrics_of(stats)


def _family(name: str, text: str, labels: tuple[str, ...], rows: Rows) -> Metric:
    """Rows with equal labels are added up, since Prometheus rejects a scrape that repeats one."""
    totals: dict[tuple[str, ...], float] = {}
    for values, number in rows:
        if number is not None:
            key = tuple(printable(str(value)) for value in values)
            totals[key] = totals.get(key, 0) + number
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"shmcache_{name}", text, labels=labels)
    for key, total in totals.items():
        family.add_metric(key, total)
    return family


def _split(name: str, text: str, label: str, parts: dict[str, int]) -> Metric:
    return _family(name, text, (label,), (((part,), number) for part, number in parts.items()))


def _eviction_ages(stats: Stats) -> Metric:
    ages = stats.eviction_ages
    buckets: list[tuple[str, float]] = [
        (str(float(bound)), sum(age.chunks for age in ages if age.under_seconds <= bound))
        for bound in _AGE_BOUNDS
    ]
    buckets.append(("+Inf", sum(age.chunks for age in ages)))
    # The pool keeps only the buckets, so the sum takes each at its middle.
    total = sum(0.75 * age.under_seconds * age.chunks for age in ages)
    text = "The time from a chunk's first store to its eviction."
    return HistogramMetricFamily("shmcache_eviction_age_seconds", text, buckets, total)


def _outcomes(tokens: TokenStats) -> dict[str, int]:
    return {name: count for name, count in asdict(tokens).items() if name != "missed_by_engines"}


def _tokens(stats: Stats) -> Iterator[Metric]:
    text = "Prompt tokens that the engines' own caches missed, by what became of them."
    yield _split("tokens_total", text, "outcome", _outcomes(stats.tokens))
    rows = (
        ((namespace.name, outcome), count)
        for namespace in stats.namespaces
        if namespace.tokens.missed_by_engines
        for outcome, count in _outcomes(namespace.tokens).items()
    )
    yield _family("namespace_tokens_total", text, ("cache_namespace", "outcome"), rows)


def metrics_of(stats: Stats) -> Iterator[Metric]:
    identity = [((stats.pool, stats.format_version), 1)]
    yield _family("pool_info", "Which pool this is.", ("pool", "format_version"), identity)
    yield _split("bytes", "The capacity, by state.", "state", asdict(stats.bytes))
    hits = {"lookup": stats.lookup_hits, "read": stats.read_hits}
    yield _split("hits_total", "Keys found.", "operation", hits)
    misses = {"lookup": stats.lookup_misses, "read": stats.read_misses}
    yield _split("misses_total", "Keys not found.", "operation", misses)
    yield _split("refused_total", "Stores refused.", "reason", asdict(stats.refused))
    yield from _tokens(stats)
    yield _eviction_ages(stats)
    # Kubernetes gives every target a label called `namespace`, so this one has another name.
    # Clients go by name, not id, or each restart of an engine would add series for ever.
    clients = Counter((client.name, client.namespace) for client in stats.clients)
    yield _family("clients", "Clients attached.", ("client", "cache_namespace"), clients.items())
    methods = Counter((c.name, c.namespace, c.copy_method) for c in stats.clients if c.copy_method)
    text = "Clients that copy KV by this method."
    yield _family(
        "client_copy_method", text, ("client", "cache_namespace", "method"), methods.items()
    )
    tables: list[tuple[Iterable[tuple[str, str, str]], Iterable[Any], dict[str, str]]] = [
        (_POOL, [stats], {}),
        (_NAMESPACE, stats.namespaces, {"cache_namespace": "name"}),
        (_TENANT, stats.tenants, {"tenant": "hash"}),
        (_CLIENT, stats.clients, {"client": "name", "cache_namespace": "namespace"}),
        (_SLAB, stats.slabs, {"chunk_bytes": "chunk_bytes"}),
        (_TIER, stats.tiers, {"tier": "name"}),
    ]
    for table, records, labels in tables:
        for field, name, text in table:
            rows = [
                (tuple(getattr(record, key) for key in labels.values()), getattr(record, field))
                for record in records
            ]
            yield _family(name, text, tuple(labels), rows)
