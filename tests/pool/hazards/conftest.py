import pytest
from actors import Actor

import shmcache


@pytest.fixture
def spawn():
    """Starts actors, and kills those that are left."""
    actors = []

    def start(script, *arguments):
        actors.append(Actor(script, *arguments))
        return actors[-1]

    yield start
    for actor in actors:
        actor.kill()


@pytest.fixture
def small_pool(pool_name):
    """Makes a 16 MiB pool, whose invariants must hold when the test ends."""
    caches = []

    def create(**options):
        caches.append(shmcache.create(pool_name, size="16MiB", **options))
        return caches[-1]

    yield create
    for cache in caches:
        cache._pool.check()
        cache.close()
