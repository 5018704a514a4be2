"""The connector's counters, and their way into vLLM's log and `/metrics`."""

from __future__ import annotations

import functools
import logging
import threading
from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_TOTALS = {
    "hit_tokens": "Tokens whose KV was loaded from the pool.",
    "loaded_bytes": "Bytes of KV loaded from the pool, summed over ranks.",
    "load_seconds": "Time spent loading, summed over ranks.",
    "saved_bytes": "Bytes of KV saved to the pool, summed over ranks.",
    "save_seconds": "Time spent saving, summed over ranks.",
}
_REASONS = (
    "lost",
    "refused",
    "no_parent",
    "no_pool",
    "stale",
    "reused",
    "backlog",
    "error",
    "not_finite",
)

logger = logging.getLogger(f"vllm.{__name__}")


@functools.cache
def log_failure(what: str) -> None:
    """Log the exception that is being handled, the first time that `what` fails."""
    logger.exception("shmcache: %s failed, which the engine ignores (repeats are not logged)", what)


class ConnectorStats(KVConnectorStats):
    """Increments by name. vLLM sends `data` between its processes."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: ConnectorStats) -> ConnectorStats:
        return ConnectorStats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return {name: round(value, 3) for name, value in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class Counters:
    """What one process has counted since vLLM last asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, float] = {}

    def add(self, name: str, amount: float) -> None:
        if amount:
            with self._lock:
                self._counts[name] = self._counts.get(name, 0) + amount

    def drop(self, reason: str, chunks: int) -> None:
        self.add(f"dropped_{reason}", chunks)

    def take(self) -> ConnectorStats | None:
        with self._lock:
            counts, self._counts = self._counts, {}
        return ConnectorStats(counts) if counts else None


class PromMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        # vLLM unregisters metrics by this prefix when it starts another engine in the process.
        totals = {
            name: self._counter_cls(f"vllm:shmcache_{name}", documentation, labelnames)
            for name, documentation in _TOTALS.items()
        }
        drops = self._counter_cls(
            "vllm:shmcache_dropped_chunks",
            "Chunks that were not saved or not loaded, by reason.",
            [*labelnames, "reason"],
        )
        self._series = {
            engine: {name: total.labels(*labels) for name, total in totals.items()}
            | {f"dropped_{reason}": drops.labels(*labels, reason) for reason in _REASONS}
            for engine, labels in per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        try:
            for name, amount in transfer_stats_data.items():
                self._series[engine_idx][name].inc(amount)
        except Exception:
            log_failure("observe")
