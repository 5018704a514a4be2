"""Eviction takes tails, and learns without ever forgetting the newest."""

import random

import pytest
from stand_in import stand_in_pool
from traffic import claim, new_prompt, serve, stranded

from shmcache import PutResult


@pytest.mark.parametrize("crowded", [False, True])
def test_prompt_longer_than_the_pool_keeps_its_head(crowded):
    with stand_in_pool(100) as cache:
        for _ in range(30 * crowded):
            serve(cache, new_prompt(10))
        keys = new_prompt(150)
        serve(cache, keys, batch=8)
        assert cache.lookup(keys) >= 90


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_one_size_never_strands_a_chunk(batch):
    rng = random.Random(batch)
    prompts = [new_prompt(3)]
    with stand_in_pool(120) as cache:
        for _ in range(300):
            head = rng.choice(prompts[-20:])[: rng.randrange(30)]
            prompts.append(head + new_prompt(rng.randint(1, 25)))
            serve(cache, prompts[-1], batch=batch)
            assert not stranded(cache, prompts[-30:])
        assert not stranded(cache, prompts)
        assert cache.stats().evictions > 2000
        cache._pool.check()


def test_store_never_evicts_its_own_parent():
    with stand_in_pool(4) as cache:
        keys = new_prompt(5)
        serve(cache, keys[:4])
        assert cache.put(keys[4], b"", parent=keys[3]) is PutResult.FULL
        assert cache.lookup(keys) == 4


def test_chunks_stranded_by_a_delete_go_before_older_ones():
    with stand_in_pool(400) as cache:
        prompts = [new_prompt(40) for _ in range(10)]
        for keys in prompts:
            serve(cache, keys)
        assert cache.delete(prompts[-1][0])
        serve(cache, new_prompt(50))
        assert not stranded(cache, prompts)
        assert sum(cache.lookup(keys) for keys in prompts) == 350


def test_stranded_chunks_rejoin_their_prefix_when_it_is_stored_again():
    with stand_in_pool(100) as cache:
        keys = new_prompt(20)
        serve(cache, keys)
        cache.delete(keys[5])
        serve(cache, keys)
        assert cache.lookup(keys) == 20
        for _ in range(40):
            serve(cache, new_prompt(7))
            assert not stranded(cache, [keys])


@pytest.mark.parametrize("length", [1, 10, 50])
def test_newest_half_hits_after_ten_turnovers_of_prompts_that_never_return(length):
    room = 1000
    with stand_in_pool(room) as cache:
        prompts = [new_prompt(length) for _ in range(10 * room // length)]
        for keys in prompts:
            serve(cache, keys)
        newest = prompts[-room // 2 // length :]
        assert sum(cache.lookup(keys) for keys in newest) == room // 2


def test_hot_prompt_outlives_a_scan():
    with stand_in_pool(200) as cache:
        hot = new_prompt(20)
        claim(cache, hot, 0)
        for _ in range(200):
            claim(cache, new_prompt(25), 0)
            assert cache.lookup(hot) == 20


def test_stats_show_that_the_pool_is_too_small():
    with stand_in_pool(100) as cache:
        prompts = [new_prompt(10) for _ in range(15)]
        for keys in prompts:
            serve(cache, keys)
        assert cache.lookup(new_prompt(10)) == 0
        stats = cache.stats()
        assert stats.recently_evicted_misses == 0
        assert sum(age.chunks for age in stats.eviction_ages) == stats.evictions == 50

        lost = 150 - sum(cache.lookup(keys) for keys in prompts)
        assert lost == 50
        assert 45 <= cache.stats().recently_evicted_misses <= 50  # ghosts may overwrite ghosts
