"""The main job, as the example does it: `vllm serve`, a daemon and a real model."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import two_engines as example


def test_a_second_server_and_a_restarted_one_reuse_every_chunk(pool_name, start_engine):
    (first, second, restarted), metrics = example.run(example.MODEL, pool_name)
    oracle = start_engine(example.MODEL, max_model_len=2560, kv_cache_memory_bytes=128 << 20)
    (expected,) = oracle.generate([first.prompt_tokens], len(first.tokens))

    full_chunks = len(first.prompt_tokens) // 256 * 256
    assert len(first.prompt_tokens) >= 2000
    assert first.cached_tokens == 0
    assert second.cached_tokens == restarted.cached_tokens == full_chunks
    assert first.tokens == second.tokens == restarted.tokens == expected.tokens

    def total(name):
        return float(re.search(rf"^vllm:shmcache_{name}_total{{.*}} (.*)$", metrics, re.M)[1])

    assert total("hit_tokens") == full_chunks
    assert total("loaded_bytes") == full_chunks * 30 * 2 * 3 * 64 * 4
    assert total("load_seconds") > 0
    assert total("dropped_chunks") == 0
