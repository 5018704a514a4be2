"""`shmcache destroy`."""

from __future__ import annotations

import click

from shmcache._diagnostics.doctor import other_pools
from shmcache._pool.creation import destroy_pool
from shmcache._pool.location import Location
from shmcache._util.text import printable
from shmcache.cli.options import pool_option


@click.command()
@pool_option
def destroy(location: Location) -> None:
    """Remove a pool. Attached clients finish safely.

    The disk and remote tiers keep their chunks; `clear` empties those.
    """
    location = location.for_administration()
    if removed := destroy_pool(location):
        line = f"removed the pool '{location.name}'; its memory is freed when its last client goes"
    else:
        line = f"there is no pool '{location.name}' ({location.path}), so nothing was removed"
    click.echo(printable(line))
    for hint in [] if removed else other_pools(location):
        click.echo(printable(hint), err=True)
