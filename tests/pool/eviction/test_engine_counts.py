"""An engine finds, marks and counts a prefix in separate calls."""

import pytest
from stand_in import stand_in_pool
from support import as_engine
from traffic import new_prompt, serve

from shmcache._client.engine import Usage


def lookup_counts(cache):
    stats = cache.stats()
    (namespace,) = stats.namespaces
    assert (namespace.hits, namespace.misses) == (stats.lookup_hits, stats.lookup_misses)
    return stats.lookup_hits, stats.lookup_misses, stats.recently_evicted_misses


def test_only_explicit_counts_reach_the_statistics(cache):
    keys = new_prompt(8)
    cache.put_prefix(keys, [b""] * 5)
    assert as_engine(cache).find(keys) == 5
    for usage in Usage:
        assert as_engine(cache).mark(keys, usage=usage) == 5
    assert lookup_counts(cache) == (0, 0, 0)
    as_engine(cache).report_lookup(hits=2, misses=3, evicted=1)
    assert lookup_counts(cache) == (2, 3, 1)


@pytest.mark.parametrize("counts", [(-1, 0, 0), (0, -1, 0), (0, 1, 2)])
def test_impossible_counts_are_an_error(cache, counts):
    with pytest.raises(ValueError, match="cannot count"):
        as_engine(cache).report_lookup(
            **dict(zip(("hits", "misses", "evicted"), counts, strict=True))
        )


def test_marks_and_leases_keep_a_prefix_and_finding_does_not():
    with stand_in_pool(100) as cache:
        marked, leased, found = prompts = [new_prompt(10) for _ in range(3)]
        for keys in prompts:
            serve(cache, keys)
        as_engine(cache).mark(leased, lease=30, usage=Usage.IN_USE)
        for _ in range(30):
            as_engine(cache).mark(marked)
            as_engine(cache).find(found)
            serve(cache, new_prompt(10))
        assert [as_engine(cache).find(keys) for keys in prompts] == [10, 10, 0]


def test_room_ends_with_the_free_pages_or_the_quota():
    with stand_in_pool(100) as cache:
        serve(cache, new_prompt(60))
        assert [as_engine(cache).has_room(pages * 4096) for pages in (40, 41)] == [True, False]
        cache._pool.set_quotas({"*": 70 * 4096})
        assert [as_engine(cache).has_room(pages * 4096) for pages in (10, 11)] == [True, False]


def test_lease_can_be_ended_but_a_longer_one_stays():
    with stand_in_pool(100) as cache:
        keys = new_prompt(10)
        serve(cache, keys)
        as_engine(cache).mark(keys, lease=15)
        as_engine(cache).mark(keys[:3], lease=30)
        as_engine(cache).end_lease(keys, within=15)
        assert cache.stats().bytes.pinned == 3 * 4096
