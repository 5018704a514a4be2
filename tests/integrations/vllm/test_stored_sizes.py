"""`shmcache size` agrees with what the connector stores of the models that need a GPU."""

from dataclasses import replace

import pytest
from simulated_groups import Full, Window
from simulation import Shape
from tiny_models import prompt

from shmcache._sizing.model_config import model_size

LAYERS = 2  # A simulated group has so many.
V4 = {"model_type": "deepseek_v4", "num_attention_heads": 64, "num_hidden_layers": LAYERS}
V4 |= {"head_dim": 512, "index_head_dim": 128, "sliding_window": 128}


@pytest.mark.parametrize(
    ("ratio", "entry_bytes", "windows"),
    [
        (4, 584 + 132, [(128, 64, 584), (8, 4, 8192), (8, 4, 2048)]),
        (128, 584, [(128, 64, 584), (128, 8, 4096)]),
    ],
)
def test_a_chunk_of_compressed_kv_holds_the_end_of_each_window(
    simulate, ratio, entry_bytes, windows
):
    """Each window is one of vLLM's: its tokens, those of its blocks, and the bytes of a token."""
    stored = LAYERS * entry_bytes * 256 // ratio
    for window, block, row in windows:
        sizes = {"block": block, "blocks": 1024 // block, "step_tokens": 256, "max_tokens": 512}
        shape = Shape((Full(), Window(window)), width=row // 8, **sizes)
        sim = simulate(shape, {"chunk_tokens": 256})
        before = sim.cache.stats().bytes.evictable
        sim.run(prompt(256, row))
        stored += sim.cache.stats().bytes.evictable - before - LAYERS * 256 * row
    size = model_size(V4 | {"compress_ratios": [ratio] * LAYERS})
    assert stored == pytest.approx(256 * size.bytes_per_token, rel=0.01)


def test_latent_kv_is_stored_once_for_all_ranks(simulate):
    config = {"num_attention_heads": 128, "num_hidden_layers": LAYERS}
    size = model_size(config | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, ranks=2)
    shape = Shape(mla=True, tp=2, width=(512 + 64) * 2 // 8, block=64, step_tokens=256)
    sim = simulate(replace(shape, max_tokens=1024), {"chunk_tokens": 256})
    sim.run(prompt(600, "latent"))
    assert sim.cache.stats().bytes.evictable == 2 * 256 * size.bytes_per_token + size.tail_bytes
