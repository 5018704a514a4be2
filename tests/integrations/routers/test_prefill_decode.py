"""The example of prefill to decode, with a real `vllm-router` and two real `vllm serve`."""

import re

import prefill_decode


def test_the_decode_engine_loads_every_full_chunk_and_gives_the_same_output(pool_name):
    routed, direct, metrics = prefill_decode.run(prefill_decode.MODEL, pool_name)
    full_chunks = len(routed.prompt_tokens) // 256 * 256
    loaded = re.search(r"^vllm:shmcache_hit_tokens_total{.*} (.*)$", metrics, re.M)[1]
    assert float(loaded) == routed.cached_tokens == full_chunks >= 768
    assert routed.tokens == direct.tokens
