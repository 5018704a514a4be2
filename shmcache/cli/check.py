"""`shmcache check`."""

from __future__ import annotations

import click

from shmcache._pool.location import Location
from shmcache._util.text import counted, printable
from shmcache.cli.options import json_option, pool_option, print_json
from shmcache.cli.pools import open_pool
from shmcache.errors import ShmCacheError


@click.command()
@pool_option
@json_option
def check(location: Location, as_json: bool) -> None:
    """Verify every invariant of a live or abandoned pool.

    Reads and stores go on meanwhile.
    """
    try:
        pool = open_pool(location)
        complete = pool.check()
    except ShmCacheError as error:
        if as_json:
            print_json(
                {"pool": location.name, "ok": False, "problem": str(error), "complete": False}
            )
        raise
    if as_json:
        print_json({"pool": location.name, "ok": True, "problem": None, "complete": complete})
    elif not complete:
        click.echo(printable(f"ok: every chunk and link is sound in the pool '{pool.name}'"))
        click.echo("Its totals were not verified, because stores changed them during the check.")
    else:
        chunks = counted(pool.stats().chunks, "chunk")
        click.echo(printable(f"ok: every invariant holds in the pool '{pool.name}', with {chunks}"))
