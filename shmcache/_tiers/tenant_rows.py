"""Tenants' rows in the table of clears, and the rules by which a bounded table takes any number.

A row voids its tenant's older records. Once those are erased it has no more use, and is retired:

1. The node that erases the server raises the *horizon*, and the server drops the tenants' stamps
   below it. The newest rows always stay.
2. Stamps reach the server in order. So a node that already had many of the rows above the horizon
   has had all below it. Any other has been away, and clears every tenant on its own machine.
3. Each node keeps a row until its drives have erased it too. A drive that is absent then can be
   told by its table later, and has every tenant cleared.
4. A server whose horizon has gone back may have such records again. Every tenant is then cleared
   in the whole fleet.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from shmcache._pool.tenants import EVERY_TENANT
from shmcache._pool.tier.requests import EVERYTHING, tenant_scope

#: The row that stores `ClearTable.retired_at` and the horizon. No tenant has this scope.
RETIRED_ROW = tenant_scope(0)
EVERY_TENANT_SCOPE = tenant_scope(EVERY_TENANT)

#: Rows are retired at least so many at a time, because each time costs those who were away.
RETIRED_AT_ONCE = 256
_KEPT_ON_SERVER, _ENOUGH_SEEN = 512, 64


def is_one_tenant(scope: int) -> bool:
    return scope > EVERY_TENANT_SCOPE


def scopes_above(scope: int) -> tuple[int, ...]:
    """The wider scopes, whose clears cover this one."""
    if is_one_tenant(scope):
        return EVERYTHING, EVERY_TENANT_SCOPE
    return () if scope == EVERYTHING else (EVERYTHING,)


def stamp_in(server: Mapping[int, int], scope: int) -> int:
    """The stamp that is current in `scope`, by the server's table."""
    return max(server.get(s, 0) for s in (scope, *scopes_above(scope)))


def next_horizon(server: Mapping[int, int], unerased: Iterable[int]) -> int | None:
    """Rule 1. `unerased` are the scopes that may still have records on the server."""
    limit = min((server[scope] for scope in unerased if is_one_tenant(scope)), default=1 << 63)
    erased = sorted(v for scope, v in server.items() if is_one_tenant(scope) and v < limit)
    if len(erased) < _KEPT_ON_SERVER + RETIRED_AT_ONCE:
        return None
    horizon = erased[-_KEPT_ON_SERVER]
    return horizon if erased[0] < horizon else None


def has_seen_all_below(horizon: int, published: Iterable[int]) -> bool:
    """Rule 2, for a node that knows these tenants' stamps to have been on the server."""
    return sum(stamp >= horizon for stamp in published) >= _ENOUGH_SEEN
