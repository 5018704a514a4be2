from functools import partial

import pytest
from sglang_server import running_server

import shmcache


@pytest.fixture
def pool(pool_name):
    with shmcache.create(pool_name, size="64MiB", min_chunk="16KiB") as cache:
        yield cache


@pytest.fixture
def start(pool_name):
    return partial(running_server, pool_name)
