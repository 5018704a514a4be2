"""`shmcache clear`."""

from __future__ import annotations

import difflib
import glob
import math
import os
import time
from collections.abc import Sequence

import click

from shmcache._pool import erasure
from shmcache._pool.location import Location, user_name
from shmcache._pool.mapping import Pool, encode_namespace
from shmcache._pool.quotas import names_model
from shmcache._pool.remarks import RESTORED
from shmcache._pool.stats import NamespaceStats
from shmcache._pool.stats_reader import read_tenant
from shmcache._pool.tier.requests import Reach, has_remote_tier
from shmcache._util.sizes import format_size
from shmcache._util.text import counted, printable
from shmcache.cli.options import Parsed, pool_option
from shmcache.cli.pools import open_pool
from shmcache.cli.tenant import SALT
from shmcache.errors import ShmCacheError

_ERASE_SECONDS = 1.0
_PLACES = {"disk": "its disk tier", "remote": "the server, and every machine that shares it"}


@click.command()
@pool_option
@click.option(
    "--namespace",
    type=Parsed("name", lambda text: encode_namespace(text).decode()),
    help="Empty only this namespace, by its full name.",
)
@click.option(
    "--tenant",
    "tenants",
    type=SALT,
    multiple=True,
    help="Empty only the tenant with this salt, for every model. - reads it from standard input. "
    "May be repeated.",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Empty every namespace, even on the other machines that share a remote tier.",
)
def clear(
    location: Location, namespace: str | None, tenants: tuple[int, ...], everything: bool
) -> None:
    """Empty and erase a pool, a namespace or a tenant, in every tier.

    It exits with 1, and says what remains, if it could not reach a tier.
    """
    if everything and namespace is not None:
        raise click.UsageError("Give --all or --namespace, but not both.")
    if tenants and (everything or namespace is not None):
        raise click.UsageError("--tenant covers every namespace. Leave out --all and --namespace.")
    pool = open_pool(location)
    reason = f"`shmcache clear`, run by {user_name(os.geteuid())}"
    if tenants:
        reach = _clear_tenants(pool, tenants, reason)
    else:
        reach = _clear_namespaces(pool, namespace, reason, everything=everything)
    if remains := reach.remains() + _finish_erasure(pool):
        raise ShmCacheError("\n  ".join(["the clear is not complete.", *remains]))


def _clear_tenants(pool: Pool, tenants: Sequence[int], reason: str) -> Reach:
    reach = Reach([], {})
    for tenant in dict.fromkeys(tenants):
        held = read_tenant(pool.handle, tenant)
        reach = pool.clear_tenant(tenant, reason=reason)  # What the last has reached, all have.
        chunks = counted(held.chunks, "chunk")
        click.echo(f"cleared the tenant {held.hash}: {chunks}, {format_size(held.bytes)}")
        if not held.chunks:
            hint = "Check the salt. The hash that `shmcache stats` shows will not do."
            click.echo(f"warning: the pool had no chunk of that tenant. {hint}", err=True)
    _show_reach(reach)
    return reach


def _show_reach(reach: Reach) -> None:
    places = ["this machine's pool", *(_PLACES[tier] for tier in reach.reached)]
    click.echo(f"reached: {', '.join(places)}{'' if reach.reached else ' only'}")


def _clear_namespaces(pool: Pool, namespace: str | None, reason: str, *, everything: bool) -> Reach:
    if namespace is None and not everything and has_remote_tier(pool):
        raise click.UsageError(
            printable(f"The pool '{pool.name}' has a remote tier, so this would empty every ")
            + "machine that shares its server. Nothing was cleared. Add --all if you mean that, "
            "or choose one namespace with --namespace."
        )
    known = pool.stats().namespaces
    names = [None] if namespace is None else _meant_by(namespace, known)
    held = [it for it in known if namespace is None or it.name in names]
    reach = Reach([], {})
    for name in names:
        # A namespace that the pool does not know may still be in a tier, so it is cleared too.
        # The daemon takes clears in order, so what the last one has reached, all have.
        reach = pool.clear(name, reason=reason)
        chosen = [it for it in held if name in (None, it.name)]
        what = f"the pool '{pool.name}'" if name is None else f"the namespace '{name}'"
        chunks = counted(sum(it.chunks for it in chosen), "chunk")
        click.echo(
            printable(f"cleared {what}: {chunks}, {format_size(sum(it.bytes for it in chosen))}")
        )
    _show_reach(reach)
    if namespace is not None and not held:
        hint = _hint(namespace, [it.name for it in known])
        click.echo(printable(f"warning: the pool had no such namespace. {hint}"), err=True)
    return reach


def _finish_erasure(pool: Pool) -> list[str]:
    """Helps a daemon for a moment, or else does all the work. Returns what nobody will erase."""
    has_daemon = erasure.is_left_to_daemon(pool.handle)
    seconds = _ERASE_SECONDS if has_daemon else math.inf
    give_up = time.monotonic() + _ERASE_SECONDS
    # Other clients' reads and stores hold bytes for a moment, so one pass may not be enough.
    while erasure.is_due(pool.handle) and time.monotonic() < give_up:
        erasure.ErasurePass(pool.handle, pool.admin_client).run(seconds)
        time.sleep(0.01)
    if not (left := pool.stats().unerased_bytes):
        return []
    if has_daemon:
        click.echo(f"the daemon is erasing the last {format_size(left)}, as `shmcache stats` shows")
        return []
    return [
        f"Up to {format_size(left)} of the pool is not erased, because other clients hold it and "
        "no daemon will see to it. Clear again once they have let go, or start a daemon."
    ]


def _meant_by(typed: str, known: Sequence[NamespaceStats]) -> list[str]:
    """`typed`, and the namespaces that it names by their model."""
    # An engine that caches for itself alone has such a name as its real one.
    fields = next((it.fields for it in known if it.name == typed), {})
    if fields and not fields.keys() & {"_superseded", RESTORED}:
        return [typed]
    literal = glob.escape(typed)
    named = [it.name for it in known if names_model(literal, it.name, it.fields)]
    return [*(name for name in named if name != typed), typed]


def _hint(typed: str, names: list[str]) -> str:
    near = [name for name in names if typed.strip("*") in name]
    near = near or difflib.get_close_matches(typed, names)
    return f"Did you mean '{near[0]}'?" if near else "`shmcache stats` lists them."
