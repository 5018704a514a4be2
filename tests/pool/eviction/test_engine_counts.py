"""An engine finds, marks and counts a prefix in separate calls."""

import pytest
from stand_in import stand_in_pool
from traffic import new_prompt, serve

from shmcache._engine import prefixes


def lookup_counts(cache):
    stats = cache.stats()
    (namespace,) = stats.namespaces
    assert (namespace.hits, namespace.misses) == (stats.lookup_hits, stats.lookup_misses)
    return stats.lookup_hits, stats.lookup_misses, stats.recently_evicted_misses


def test_only_explicit_counts_reach_the_statistics(cache):
    keys = new_prompt(8)
    cache.put_prefix(keys, [b""] * 5)
    assert prefixes.find(cache, keys) == 5
    for usage in prefixes.Usage:
        assert prefixes.mark(cache, keys, usage=usage) == 5
    assert lookup_counts(cache) == (0, 0, 0)
    prefixes.count_lookup(cache, hits=2, misses=3, evicted=1)
    assert lookup_counts(cache) == (2, 3, 1)


@pytest.mark.parametrize("counts", [(-1, 0, 0), (0, -1, 0), (0, 1, 2)])
def test_impossible_counts_are_an_error(cache, counts):
    with pytest.raises(ValueError, match="cannot count"):
        prefixes.count_lookup(
            cache, **dict(zip(("hits", "misses", "evicted"), counts, strict=True))
        )


def test_marks_and_leases_keep_a_prefix_and_finding_does_not():
    with stand_in_pool(100) as cache:
        marked, leased, found = prompts = [new_prompt(10) for _ in range(3)]
        for keys in prompts:
            serve(cache, keys)
        prefixes.mark(cache, leased, lease=30, usage=prefixes.Usage.IN_USE)
        for _ in range(30):
            prefixes.mark(cache, marked)
            prefixes.find(cache, found)
            serve(cache, new_prompt(10))
        assert [prefixes.find(cache, keys) for keys in prompts] == [10, 10, 0]


def test_room_ends_with_the_free_pages_or_the_quota():
    with stand_in_pool(100) as cache:
        serve(cache, new_prompt(60))
        assert [prefixes.has_room(cache, pages * 4096) for pages in (40, 41)] == [True, False]
        cache._pool.set_quotas({"*": 70 * 4096})
        assert [prefixes.has_room(cache, pages * 4096) for pages in (10, 11)] == [True, False]


def test_lease_can_be_ended_but_a_longer_one_stays():
    with stand_in_pool(100) as cache:
        keys = new_prompt(10)
        serve(cache, keys)
        prefixes.mark(cache, keys, lease=15)
        prefixes.mark(cache, keys[:3], lease=30)
        prefixes.end_lease(cache, keys, within=15)
        assert cache.stats().bytes.pinned == 3 * 4096
