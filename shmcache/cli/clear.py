"""`shmcache clear`."""

from __future__ import annotations

import difflib
import os

import click

from shmcache._pool.location import Location, user_name
from shmcache._pool.mapping import encode_namespace
from shmcache._util.sizes import format_size
from shmcache._util.text import counted, plain
from shmcache.cli.options import Parsed, pool_option
from shmcache.cli.pools import open_pool


@click.command()
@pool_option
@click.option(
    "--namespace",
    type=Parsed("name", lambda text: encode_namespace(text).decode()),
    help="Empty only this namespace, by its full name.",
)
def clear(location: Location, namespace: str | None) -> None:
    """Empty a pool or one namespace, in every tier."""
    pool = open_pool(location)
    spaces = pool.stats().namespaces
    chosen = [space for space in spaces if namespace in (None, space.name)]
    # A namespace that the pool does not know may still be in a tier, so it is cleared all the same.
    pool.clear(namespace, reason=f"`shmcache clear`, run by {user_name(os.geteuid())}")
    what = f"the pool '{pool.name}'" if namespace is None else f"the namespace '{namespace}'"
    chunks = counted(sum(space.chunks for space in chosen), "chunk")
    size = format_size(sum(space.bytes for space in chosen))
    click.echo(plain(f"cleared {what}: {chunks}, {size}"))
    if namespace is not None and not chosen:
        names = [space.name for space in spaces]
        near = [name for name in names if namespace.strip("*") in name]
        near = near or difflib.get_close_matches(namespace, names)
        hint = f" Did you mean '{near[0]}'?" if near else " `shmcache stats` lists them."
        click.echo(plain(f"warning: the pool had no such namespace.{hint}"), err=True)
