"""`shmcache clear`."""

from __future__ import annotations

import difflib
import glob
import os
from collections.abc import Sequence

import click

from shmcache._pool.location import Location, user_name
from shmcache._pool.mapping import encode_namespace
from shmcache._pool.quotas import names_model
from shmcache._pool.stats import NamespaceStats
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
    names = [None] if namespace is None else _meant_by(namespace, known)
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


def _meant_by(typed: str, known: Sequence[NamespaceStats]) -> list[str]:
    """`typed`, and the namespaces that it names by their model."""
    # An engine that caches for itself alone has such a name as its real one.
    if any(it.name == typed and it.fields and "_superseded" not in it.fields for it in known):
        return [typed]
    literal = glob.escape(typed)
    return [*(it.name for it in known if names_model(literal, it.name, it.fields)), typed]


def _hint(typed: str, names: list[str]) -> str:
    near = [name for name in names if typed.strip("*") in name]
    near = near or difflib.get_close_matches(typed, names)
    return f"Did you mean '{near[0]}'?" if near else "`shmcache stats` lists them."
