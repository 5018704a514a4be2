"""What an engine reports to the pool, for `stats`, the metrics and the daemon's log to show."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from shmcache._client.cache import Cache
from shmcache._pool import reports
from shmcache._pool.keys import Key

log = logging.getLogger(__name__)


def report_request(
    cache: Cache,
    *,
    missed: int,
    served: int = 0,
    evicted: int = 0,
    too_short: int = 0,
    skipped: int = 0,
    too_late: int = 0,
) -> None:
    """Count one request's prompt tokens. Call it once for each request, when its hit is final.

    Args:
        cache: A client in the engine's namespace.
        missed: The tokens that the engine's own cache did not have.
        served: Those of them that the pool supplied.
        evicted: Those that a larger pool would have had; see `count_evicted`.
        too_short: Those that do not fill a chunk, or that the engine must compute in any case.
        skipped: Those that the request did not allow to be loaded.
        too_late: Those that a lower tier was still reading when the engine stopped waiting.

    The tokens that remain are counted as new. Reasons that overlap are counted once, in this
    order of precedence: served, skipped, too short, too late, evicted.
    """
    remaining = max(missed, 0)

    def take(tokens: int) -> int:
        nonlocal remaining
        taken = min(max(tokens, 0), remaining)
        remaining -= taken
        return taken

    served, skipped, too_short, too_late, evicted = map(
        take, (served, skipped, too_short, too_late, evicted)
    )
    reports.add_tokens(cache._client, (served, remaining, evicted, too_short, skipped, too_late))


def count_evicted(cache: Cache, keys: Sequence[Key]) -> int:
    """How many leading `keys` missed because of a recent eviction.

    `keys` are those of a prefix from its first miss on. Nothing is counted or marked as used.
    """
    return reports.count_evicted(cache._client, keys)


def clear(cache: Cache, reason: str) -> None:
    """Like `Cache.clear`, and logs `reason` here, in the daemon's log and in `stats`.

    `reason` says who asked, such as "vLLM reset its prefix cache". The pool keeps 63 bytes of it.
    """
    log.warning("clearing the namespace '%s' for every engine: %s", cache._namespace, reason)
    cache._pool.clear(cache._namespace, client=cache._client, reason=reason)
