"""`shmcache stats`."""

from __future__ import annotations

import click

from shmcache.cli.options import json_option, pool_option, print_json
from shmcache.files import Location
from shmcache.pool import Pool


@click.command()
@pool_option
@json_option
def stats(location: Location, as_json: bool) -> None:
    """Show what a pool holds and how well it works."""
    figures = Pool.open(location).stats().as_dict()
    if as_json:
        print_json(figures)
    else:
        for name, value in figures.items():
            click.echo(f"{name}: {value!r}")
