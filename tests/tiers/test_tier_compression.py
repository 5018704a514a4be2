"""A tier compresses unless that holds it back."""

import pytest
from tier_nodes import MIB

from shmcache._tiers.compression import Compression

GIB = 1024 * MIB


def share_of_best(choice, plain, compressed, writes=300):
    """Runs a tier that is always behind, at the given speeds in GiB/s."""
    seconds = 0.0
    for _ in range(writes):
        compress = choice.choose(10 * GIB)
        took = 0.5 / (compressed if compress else plain)
        choice.note_write(compress, GIB // 2, took)
        seconds += took
    return writes * 0.5 / seconds / max(plain, compressed)


@pytest.mark.parametrize(
    ("cores", "plain", "compressed"),
    [(2, 2.5, 1.0), (2, 0.1, 0.147), (2, 0.8, 0.5), (64, 6, 8.8), (64, 6, 2)],
)
def test_tier_that_is_behind_comes_near_the_faster_way(cores, plain, compressed):
    assert share_of_best(Compression("auto", cores), plain, compressed) > 0.93


def test_choice_follows_the_machine_and_compression_returns_once_the_tier_has_caught_up():
    choice = Compression("auto", 64)
    assert share_of_best(choice, 3, 4.4) > 0.93
    assert share_of_best(choice, 3, 1) > 0.85
    share_of_best(choice, 3, 1, writes=1 + choice.choose(GIB))
    assert not choice.choose(MIB), "the end of a backlog is written as fast as the rest"
    choice.note_caught_up()
    assert choice.choose(MIB)
