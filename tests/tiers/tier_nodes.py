"""A node is a pool with its tiers running, either in this process or in a real daemon."""

import itertools
import secrets
import signal

import numpy as np
from compatibility import released
from daemons import Daemon
from support import KIB, MIB
from tier_servers import eventually

import shmcache
from shmcache._tiers import TierConfig, TierService

NAMESPACE = "model"


def noise(seed, nbytes=64 * KIB):
    """Bytes that do not compress."""
    return np.random.default_rng(seed).bytes(nbytes)


def floats(seed, nbytes=64 * KIB):
    """Bytes that compress as KV does: bfloat16 drawn from a bell curve."""
    wide = np.random.default_rng(seed).standard_normal(nbytes // 2, dtype=np.float32)
    return (wide.view(np.uint32) >> 16).astype(np.uint16).tobytes()


def prefix(seed, length=4, nbytes=64 * KIB):
    """The keys and values of one prompt. Every other value compresses."""
    keys = shmcache.prefix_keys([seed] * length, chunk_tokens=1)
    return keys, [(floats, noise)[i % 2]([seed, i], nbytes) for i in range(length)]


def records(folder):
    return sorted(folder.glob("records-*/*"))


class Node:
    """`disk` is a directory, or a list of them. Unless `warm`, a reboot leaves the pool empty."""

    def __init__(
        self, *, size=32 * MIB, disk=None, disk_size=64 * MIB, remote=None, warm=False, **options
    ):
        self.options = options
        self.size = size
        folders = disk and list(map(str, disk if isinstance(disk, list) else [disk]))
        self.config = TierConfig(folders, disk and disk_size, remote, warm=warm)
        self.pool = f"test-tiers-{secrets.token_hex(6)}"
        self.cache = None
        self._running = None

    def boot(self):
        self.cache = shmcache.create(self.pool, size=self.size, namespace=NAMESPACE, **self.options)
        self.start()
        return self

    def start(self):
        self._running = TierService(self.cache._pool, self.config)
        self._running.start()

    def stop(self):
        if self._running:
            self._running.stop(10)
            self._running = None

    def power_off(self):
        self.stop()
        if self.cache:
            self.cache.close()
            self.cache = None
            shmcache.destroy(self.pool)

    def reboot(self):
        """Carries on with a new, empty pool."""
        self.power_off()
        return self.boot()

    def attach(self, namespace):
        return shmcache.attach(self.pool, namespace=namespace)

    def tier(self, name):
        return next(tier for tier in self.cache.stats().as_dict()["tiers"] if tier["name"] == name)

    def drain(self):
        eventually(lambda: not any(t["backlog"] for t in self.cache.stats().as_dict()["tiers"]))

    def store(self, keys, values, cache=None, **options):
        assert (cache or self.cache).put_prefix(keys, values, **options) == len(keys)
        self.drain()

    def fetch(self, keys, values, cache=None):
        """Prefetches, checks every byte that is in the pool, and returns the leading count."""
        cache = cache or self.cache
        found = cache.prefetch(keys, timeout=20).result(30)
        for i, (key, value) in enumerate(zip(keys, values, strict=True)):
            same = cache.get(key) in ((value,) if i < found else (value, None))
            assert same, f"chunk {i} is wrong"
        return found


class DaemonNode(Node):
    """`wrapper` is a command that the daemon is run through."""

    def __init__(self, *, wrapper=(), flags=(), **settings):
        super().__init__(**settings)
        self.wrapper = wrapper
        self.flags = flags

    def start(self):
        config, flags = self.config, [*self.flags]
        for folder, size in config.drives.items():
            flags += ["--disk", folder, "--disk-size", size]
        if not config.warm and not released.is_prefix(self.wrapper):  # The release has no --warm.
            flags += ["--warm", "off"]
        if config.remote:
            flags += ["--remote", config.remote]
        self.daemon = Daemon(self.pool, *flags, size=self.size, prefix=self.wrapper)
        self._running = self.process = self.daemon.process

    def stop(self, how=signal.SIGTERM):
        if self._running:
            self._running = None
            self.process.send_signal(signal.SIGCONT if how == signal.SIGTERM else how)
            self.daemon.stop(how)


def recovers(writer, reader):
    """Waits until a new prefix gets from one node to the other."""
    seeds = itertools.count(1000)

    def gets_through():
        prompt = prefix(next(seeds), 6, 4 * KIB)
        writer.store(*prompt)
        return reader.fetch(*prompt) == 6

    return eventually(gets_through)
