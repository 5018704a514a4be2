"""Damage as a user meets it: through attach, stats and check. fuzz.c goes deeper into the C."""

import collections
import json
import os
import random

from click.testing import CliRunner
from support import chain

import shmcache
from shmcache._pool import mapping as pool_module
from shmcache.cli import main

CASES = 200


def busy_pool(name):
    """The pool's path, and the bytes ahead of its data."""
    with shmcache.create(name, size="16MiB") as cache:
        cache.describe({"model": "tiny"})
        for prompt in range(40):
            cache.put_prefix(chain(prompt, 8), [bytes(prompt % 3 * 40_000)] * 8)
        cache.pin(b"39/0")
        size = cache.stats().metadata_bytes
        return cache._pool.location.path, bytes(cache._pool.readable[:size])


def damage(rng, fd, metadata, in_use):
    os.ftruncate(fd, 16 << 20)
    os.pwrite(fd, metadata, 0)
    for _ in range(rng.choice([1, 5, 100])):
        # The header's few bytes and the namespace's texts would otherwise seldom be hit.
        near = rng.choice([0, metadata.index(b"default\0"), metadata.index(b'{"model')])
        at = near + rng.randrange(300) if rng.random() < 0.05 else rng.choice(in_use)
        os.pwrite(fd, rng.randbytes(rng.choice([1, 1, 8, 200])), at)
    if rng.random() < 0.1:
        os.ftruncate(fd, rng.randrange(rng.choice([64, 16 << 20])))


def outcome(name):
    try:
        with shmcache.attach(name) as cache:
            stats = cache.stats().as_dict()
            assert json.loads(json.dumps(stats))["capacity_bytes"] == sum(stats["bytes"].values())
            assert min(stats["bytes"].values()) >= 0
            cache._pool.check()
    except shmcache.ShmCacheError as error:
        return type(error)
    return None


def test_damage_gives_an_error_and_never_a_traceback(pool_name, monkeypatch):
    monkeypatch.setattr(pool_module, "_LOCK_WAIT_SECONDS", 0)
    rng, outcomes = random.Random(0), collections.Counter()
    path, metadata = busy_pool(pool_name)
    in_use = [at for at, byte in enumerate(metadata) if byte]
    for case in range(CASES):
        os.unlink(path)  # the last file may still be mapped, and must not shrink
        with open(path, "wb") as file:
            damage(rng, file.fileno(), metadata, in_use)
        outcomes[outcome(pool_name)] += 1
        done = CliRunner().invoke(main, ["stats" if case % 2 else "check", "--pool", pool_name])
        assert done.exit_code in (0, 1)
        assert isinstance(done.exception, SystemExit | None), (case, done.exc_info)
    assert outcomes[None] > CASES / 20
    assert outcomes[shmcache.PoolInvalid] > CASES / 20
