"""`shmcache clear`."""

from __future__ import annotations

import difflib
import os

import click

from shmcache._diagnostics.sharing import with_aliases
from shmcache._pool.location import Location, user_name
from shmcache._pool.mapping import encode_namespace
from shmcache._util.sizes import format_size
from shmcache._util.text import counted, printable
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
    known = pool.stats().namespaces
    names = [None] if namespace is None else with_aliases(namespace, known)
    held = [it for it in known if namespace is None or it.name in names]
    for name in names:
        # A namespace that the pool does not know may still be in a tier, so it is cleared too.
        pool.clear(name, reason=f"`shmcache clear`, run by {user_name(os.geteuid())}")
        chosen = [it for it in held if name in (None, it.name)]
        what = f"the pool '{pool.name}'" if name is None else f"the namespace '{name}'"
        chunks = counted(sum(it.chunks for it in chosen), "chunk")
        click.echo(
            printable(f"cleared {what}: {chunks}, {format_size(sum(it.bytes for it in chosen))}")
        )
    if namespace is not None and not held:
        hint = _hint(namespace, [it.name for it in known])
        click.echo(printable(f"warning: the pool had no such namespace. {hint}"), err=True)


def _hint(typed: str, names: list[str]) -> str:
    near = [name for name in names if typed.strip("*") in name]
    near = near or difflib.get_close_matches(typed, names)
    return f"Did you mean '{near[0]}'?" if near else "`shmcache stats` lists them."
