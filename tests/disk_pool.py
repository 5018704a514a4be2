"""A pool that does not outlast the `with` block, above a disk tier that does."""

from contextlib import contextmanager

from daemons import Daemon
from support import eventually

import shmcache


@contextmanager
def pool_on_disk(name, folder):
    flags = ["--rm", "--disk", folder, "--disk-size", "64MiB", "--warm", "off"]
    with Daemon(name, *flags), shmcache.attach(name) as cache:
        yield cache
        eventually(
            lambda: not any(tier["backlog"] for tier in cache.stats().as_dict()["tiers"]), 60
        )
