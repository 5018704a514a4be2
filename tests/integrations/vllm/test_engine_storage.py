"""`shmcache size` agrees with what real engines store, for each kind of model that a CPU runs."""

import json
from pathlib import Path

import pytest
from daemons import invoke
from model_families import write_family
from tiny_models import new_prompt, write_model

import shmcache

TOKENS = 900


@pytest.mark.parametrize(
    ("family", "window"),
    [
        ("llama", None),
        ("gemma2", 128),
        ("gemma2", 512),
        ("gemma4_text", 128),
        ("llama4_text", None),
        ("granitemoehybrid", None),
        ("qwen3_5_text", None),
    ],
)
def test_a_conversation_takes_the_bytes_that_size_gives(
    family, window, tmp_path, pool_name, start_engine
):
    if family in ("llama", "gemma2"):
        model = write_model(tmp_path, sliding=family == "gemma2")
    else:
        model = write_family(tmp_path, family)
    if window:
        config = Path(model, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": window}))
    size = json.loads(invoke("size", model, "--json").output)
    expected = TOKENS // 256 * size["chunk_bytes"] + size["checkpoint_bytes"] + size["tail_bytes"]
    with shmcache.create(pool_name, size="32MiB") as cache:
        engine = start_engine(model, pool_name, {"chunk_tokens": None}, enable_prefix_caching=True)
        engine.generate([new_prompt(TOKENS)])
        # The pool pads each checkpoint to a page.
        assert cache.stats().namespaces[-1].bytes == pytest.approx(expected, rel=0.01)
