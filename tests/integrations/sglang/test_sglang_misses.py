"""The reasons that an SGLang server gives for its misses, on a real pool."""

import hashlib

import pytest
from support import as_engine

from shmcache.integrations._common.outcomes import Outcomes
from shmcache.integrations.sglang import _misses
from shmcache.integrations.sglang._internals import Admitted

PAGE = 64
TOKENS = list(range(3 * PAGE + 10))


def page_hashes(tokens):
    ends = range(PAGE, len(tokens) + 1, PAGE)
    return [hashlib.sha256(repr(tokens[:end]).encode()).hexdigest() for end in ends]


def reasons(pool, tokens):
    request = Admitted(tokens, None, 0, 0, PAGE, lambda: page_hashes(tokens), None)
    outcomes = Outcomes(0, len(tokens))
    _misses.explain(as_engine(pool), "kv:", request, outcomes)
    return outcomes.counts


@pytest.mark.parametrize("reason", ["declined", "evicted", "not_kept"])
def test_pages_that_were_stored_miss_for_the_reason_that_holds(pool, reason):
    assert not reasons(pool, TOKENS)
    pool.put_prefix([f"kv:{one}" for one in page_hashes(TOKENS)], [bytes(4096)] * 3)
    if reason == "evicted":
        pool.reserve("everything", pool.stats().capacity_bytes).abort()
    elif reason == "not_kept":
        pool.clear()
    assert reasons(pool, TOKENS) == {reason: 3 * PAGE, "too_short": 10}


def test_only_the_shared_part_of_a_page_is_too_short(pool):
    reasons(pool, TOKENS)
    assert reasons(pool, TOKENS[:20] + [0] * 200) == {"too_short": 20}
