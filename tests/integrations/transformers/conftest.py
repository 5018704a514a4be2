import pytest

import shmcache


@pytest.fixture
def connect(pool_name):
    from prompt_models import CHUNK

    from shmcache.integrations.transformers import PromptCache

    opened = []

    def connect(model, **options):
        opened.append(PromptCache(model, pool_name, **{"chunk_tokens": CHUNK, **options}))
        return opened[-1]

    yield connect
    for prompts in opened:
        prompts.close()


@pytest.fixture
def pool(pool_name):
    with shmcache.create(pool_name, size="16MiB") as cache:
        yield cache
