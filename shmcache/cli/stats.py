"""`shmcache stats`."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator

import click
from rich.console import Group, RenderableType
from rich.live import Live

from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.stats import Stats
from shmcache.cli.options import SECONDS, json_option, pool_option, print_json
from shmcache.cli.pools import open_pool
from shmcache.cli.screen import console, paragraph, show
from shmcache.cli.stats_view import Earlier, view
from shmcache.errors import PoolNotFound

Sample = tuple[Stats | None, Earlier | None]


@click.command()
@pool_option
@json_option
@click.option("--watch", is_flag=True, help="Keep showing it, with rates, until Ctrl-C.")
@click.option(
    "--interval",
    type=SECONDS,
    default="1",
    show_default=True,
    help="How often --watch looks.",
)
def stats(location: Location, as_json: bool, watch: bool, interval: float) -> None:
    """Show what a pool holds and how well it works."""
    if watch:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # to restore the terminal
        with contextlib.suppress(KeyboardInterrupt):
            _watch(_samples(open_pool(location), interval), as_json)
    elif as_json:
        print_json(open_pool(location).stats().as_dict())
    else:
        show(view(open_pool(location).stats()))


def _samples(pool: Pool, interval: float) -> Iterator[Sample]:
    """Follows the pool's name, so that watching never keeps a destroyed pool in memory."""
    while True:
        current, then = pool.stats(), time.monotonic()
        yield current, None
        time.sleep(interval)
        while not pool.replaced():
            before, current, now = current, pool.stats(), time.monotonic()
            yield current, Earlier(before, now - then)
            then = now
            time.sleep(interval)
        location = pool.location
        del pool
        yield None, None
        pool = _successor(location)


def _successor(location: Location) -> Pool:
    while True:
        with contextlib.suppress(PoolNotFound):
            return Pool.open(location, timeout=60)


def _frame(sample: Sample) -> RenderableType:
    if sample[0] is None:
        return paragraph("The pool was removed. Waiting for a new one.", "yellow")
    return view(sample[0], sample[1])


def _watch(samples: Iterator[Sample], as_json: bool) -> None:
    if as_json:
        for current, _ in samples:
            if current:
                click.echo(json.dumps(current.as_dict()))
    elif sys.stdout.isatty() and not console().is_dumb_terminal:
        with Live(console=console(), screen=True, auto_refresh=False) as live:
            for sample in samples:
                live.update(_frame(sample), refresh=True)
    else:
        for sample in samples:
            show(Group(_frame(sample), ""))
