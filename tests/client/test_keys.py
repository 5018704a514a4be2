"""Keys, and the keys of a prompt."""

import hashlib
import struct

import numpy as np
import pytest

import shmcache
from shmcache import prefix_keys


def test_prefix_keys_are_the_same_in_every_release():
    key = hashlib.sha256(b"shmcache prefix 1\x02\0\0\0salt").digest()
    first = hashlib.sha256(key + struct.pack("<2I", 1, 2)).digest()
    second = hashlib.sha256(first + struct.pack("<2I", 3, 2**32 - 1)).digest()
    assert prefix_keys([1, 2, 3, 2**32 - 1, 5], 2, salt=b"salt") == [first, second]


def test_key_covers_every_earlier_token_the_salt_and_the_chunk_size():
    tokens = list(range(8))
    variants = [
        prefix_keys(tokens, 4),
        prefix_keys([9, *tokens[1:]], 4),
        prefix_keys(tokens, 4, salt=b"x"),
        prefix_keys(tokens, 8),
    ]
    assert len({keys[-1] for keys in variants}) == 4
    assert prefix_keys([*tokens[:7], 9], 4)[0] == variants[0][0]


@pytest.mark.parametrize("form", [tuple, iter, np.array, lambda ids: np.array(ids, ">i2")])
def test_tokens_give_the_same_keys_in_any_container(form):
    assert prefix_keys(form([5, 6, 7, 300]), 2) == prefix_keys([5, 6, 7, 300], 2)


@pytest.mark.parametrize(
    ("tokens", "error", "cause"),
    [
        ("some text", TypeError, "tokenize"),
        ([1.5, 2], TypeError, "integers"),
        (np.array([1.0, 2.0]), TypeError, "integers"),
        ([-1, 2], ValueError, "from 0 to"),
        (np.array([2**32, 2]), ValueError, "from 0 to"),
        (np.zeros((1, 4), int), ValueError, "one prompt"),
    ],
)
def test_bad_tokens_are_refused_by_name(tokens, error, cause):
    with pytest.raises(error, match=cause):
        prefix_keys(tokens, 2)


def test_keys_that_nearly_collide_stay_apart(cache):
    long = b"k" * 33
    keys = [b"k", b"k\0", b"k" * 32, long, long + b"!", hashlib.sha256(long).digest(), b"k" * 4096]
    for number, key in enumerate(keys):
        assert cache.put(key, bytes([number])) is shmcache.PutResult.STORED
    assert [cache.get(key)[0] for key in keys] == list(range(len(keys)))
    assert cache.lookup(keys) == len(keys)
    assert cache.lookup([keys[0], b"k" * 35]) == 1


def test_text_key_is_its_utf8(cache):
    cache.put("clé", b"value")
    assert cache.get("clé".encode()) == b"value"
    assert cache.lookup(["clé".encode(), "clé"]) == 2


@pytest.mark.parametrize(
    ("key", "error"),
    [(b"", ValueError), ("", ValueError), (b"k" * 4097, ValueError), (7, TypeError)],
)
def test_bad_key_is_refused_by_every_call(cache, key, error):
    calls = [
        lambda: key in cache,
        lambda: cache.lookup([b"good", key]),
        lambda: cache.get(key),
        lambda: cache.get_into(key, bytearray(1)),
        lambda: cache.pin(key),
        lambda: cache.put(key, b"x"),
        lambda: cache.put(b"good", b"x", parent=key),
        lambda: cache.put_prefix([b"good", key], [b"x"]),
        lambda: cache.reserve(key, 1),
        lambda: cache.delete(key),
        lambda: cache.prefetch([key]),
    ]
    for call in calls:
        with pytest.raises(error, match="key"):
            call()
    assert cache.stats().chunks == 0


def test_one_key_is_not_taken_for_a_list_of_them(cache):
    with pytest.raises(TypeError, match="list of keys"):
        cache.lookup("abc")


def test_prompt_of_many_thousand_keys_is_found_whole(pool_name):
    keys = prefix_keys(range(5000), 1)
    with shmcache.create(pool_name, size="64MiB", min_chunk="4KiB") as cache:
        assert cache.put_prefix(keys, [b"x"] * 4500) == 4500
        assert cache.lookup(keys) == 4500
