from contextlib import ExitStack

import pytest
from lmcache_requests import configure

import shmcache
from bench.integrations.lmcache_engine import running_engine


@pytest.fixture
def pool(pool_name):
    with shmcache.create(pool_name, size="64MiB") as cache:
        yield cache


@pytest.fixture
def start(pool_name):
    with ExitStack() as engines:

        def start(options=None, settings=None, **model):
            config = configure(pool_name, options, **(settings or {}))
            return engines.enter_context(running_engine(config, **model))

        yield start
