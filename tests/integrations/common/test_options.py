"""Every integration reads its options in the same way."""

import pytest

from shmcache.integrations._common import options

PARSERS = {
    "pool": options.parse_pool,
    "chunk_tokens": options.parse_count,
    "weights_version": options.parse_text,
    "synchronous": options.parse_switch,
}


def read(given, prefix=""):
    return options.read_options(given, PARSERS, where="extra_config", prefix=prefix)


def test_values_are_read_as_templates_write_them():
    given = {"pool": None, "chunk_tokens": " 512.0", "weights_version": 7, "synchronous": "True"}
    assert read(given) == {"chunk_tokens": 512, "weights_version": "7", "synchronous": True}
    assert read(None) == {}


def test_with_a_prefix_the_keys_of_other_plug_ins_are_ignored():
    assert read({"shmcache.pool": "chat", "pool": 5, 3: 4}, options.PREFIX) == {"pool": "chat"}


@pytest.mark.parametrize(
    ("given", "prefix", "message"),
    [
        ({"chunk_token": 8}, "", "unknown key 'chunk_token'. Did you mean 'chunk_tokens'"),
        ({" Shmcache_pool": "x"}, options.PREFIX, "Did you mean 'shmcache.pool'"),
        ({"shmcache.weights_version": 1.10}, options.PREFIX, "weights_version.*text in quotes"),
        ({"chunk_tokens": 0}, "", "'chunk_tokens' in extra_config: .*above zero"),
        ({"synchronous": 1}, "", "true or false"),
        ({"pool": " chat"}, "", "a pool's name or path"),
    ],
)
def test_a_mistake_is_named(given, prefix, message):
    with pytest.raises(ValueError, match=message):
        read(given, prefix)
