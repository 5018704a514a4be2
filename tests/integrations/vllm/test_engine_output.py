"""On real engines, a hit gives the output of a run with no cache."""

import re
from pathlib import Path

import pytest
import torch
from daemons import run_cli
from engines import (
    BLOCK,
    CHUNK,
    Engine,
    assert_same_output,
    check_boundaries,
    check_chat,
    check_that_a_chat_needs_its_tails,
    transfer_config,
)
from tiny_models import HIDDEN, WINDOW, new_prompt, write_adapter

import shmcache
from shmcache._transfer.host import HostTransfer

BOUNDARY = [3 * CHUNK - 1, 3 * CHUNK, 3 * CHUNK + 1]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return Path(write_adapter(tmp_path_factory.mktemp("adapter"), seed=1))


@pytest.fixture(scope="module")
def twins(llama, module_pool, adapter):
    """They differ only in what does not change KV. The second prefills in odd small pieces."""
    extras = {"enable_lora": True, "enable_prompt_embeds": True}
    with (
        Engine(llama, module_pool, **extras) as one,
        Engine(
            llama, module_pool, {"synchronous": True}, max_num_batched_tokens=50, seed=7, **extras
        ) as other,
    ):
        yield one, other


def test_prompts_around_a_chunk_boundary_match_at_every_local_hit(twins, uncached):
    check_boundaries(*twins, uncached, BOUNDARY)


def test_chunks_saved_during_chunked_prefill_match(twins, uncached):
    check_boundaries(*reversed(twins), uncached, BOUNDARY)


def test_the_next_turn_of_a_chat_resumes_where_the_last_one_stopped(twins, uncached):
    check_chat(twins, uncached, [40, 13, 3, 70])


def test_these_tests_would_notice_a_partial_block_that_was_left_out(twins, uncached):
    check_that_a_chat_needs_its_tails(twins, uncached)


def _spoil_loads(llm, spoil):
    if spoil:
        HostTransfer.real_load = HostTransfer.load
        HostTransfer.load = lambda self, cache, keys, *_: len(keys)
    else:
        HostTransfer.load = HostTransfer.real_load


def test_these_tests_would_notice_wrong_kv(twins):
    tokens = new_prompt(200)
    expected = twins[0].generate([tokens])
    twins[1].call(_spoil_loads, True)
    results = twins[1].generate([tokens])
    twins[1].call(_spoil_loads, False)
    assert results[0].tokens != expected[0].tokens


def test_salts_adapters_and_embeddings_hit_only_their_own_kv(twins, adapter):
    from vllm.lora.request import LoRARequest

    tokens = new_prompt(2 * CHUNK + 5)
    embeddings = torch.randn(len(tokens), HIDDEN, generator=torch.Generator().manual_seed(0))

    def check(request, **kwargs):
        for engine in twins:
            engine.forget()
        missed, hit = (engine.generate([request], **kwargs) for engine in twins)
        assert (missed[0].cached, hit[0].cached) == (0, 2 * CHUNK)
        assert_same_output(hit, missed)
        return hit[0].tokens

    base = check(tokens)
    for salt in ("one", "two"):
        assert check({"prompt_token_ids": tokens, "cache_salt": salt}) == base
    for scale in (0.05, 0.06):
        check({"prompt_embeds": embeddings * scale})
    adapted = check(tokens, lora_request=LoRARequest("tuned", 1, str(adapter)))
    renewed = LoRARequest("tuned", 2, write_adapter(adapter, seed=2))  # the same name and path
    twins[0].forget()
    (result,) = twins[0].generate([tokens], lora_request=renewed)
    assert result.cached == 0
    assert len({tuple(output) for output in (base, adapted, result.tokens)}) == 3


def test_bytes_and_tokens_are_counted_in_vllms_metrics(twins):
    tokens = new_prompt(3 * CHUNK + BLOCK)  # After a second tenant, a tail ends only with a block.
    gains = []
    for engine in twins:
        before = engine.metrics()
        engine.generate([tokens], 1)
        gains.append({name: value - before[name] for name, value in engine.metrics().items()})
    token_bytes = 2 * 2 * HIDDEN * 4  # The tail is saved as a chunk, and loaded as one block.
    assert gains[0]["saved_bytes"] == 4 * CHUNK * token_bytes
    assert gains[1]["loaded_bytes"] == (3 * CHUNK + BLOCK) * token_bytes
    assert (gains[0]["hit_tokens"], gains[1]["hit_tokens"]) == (0, len(tokens) - 1)
    assert gains[0]["save_seconds"] > 0 and gains[1]["load_seconds"] > 0


def test_another_dtype_misses_and_stats_show_why(twins, llama, module_pool, start_engine):
    tokens = new_prompt(200)
    twins[0].generate([tokens])
    assert start_engine(llama, module_pool, dtype="bfloat16").generate([tokens])[0].cached == 0
    with shmcache.attach(module_pool) as cache:
        spaces = [n for n in cache.stats().as_dict()["namespaces"] if n["name"].startswith("vllm/")]
    one, other = (space["fields"] for space in spaces)
    assert {one["dtype"], other["dtype"]} == {"torch.float32", "torch.bfloat16"}
    assert one["weights"] == other["weights"]
    assert one["backend"].startswith("CPU_ATTN:")
    shown = run_cli("stats", "--pool", module_pool).stdout
    assert re.search(r"differs from #\d in dtype: torch.\w+, not torch.\w+", shown), shown


def test_a_sliding_window_model_matches_and_loads_only_its_window(gemma, pool_name, start_engine):
    engine = start_engine(gemma, pool_name, {"size": "64MiB"}, max_num_batched_tokens=100)
    oracle = start_engine(gemma, enable_prefix_caching=False)
    check_boundaries(engine, engine, oracle, [5 * CHUNK - 1, 5 * CHUNK, 5 * CHUNK + 1])

    (answer,) = engine.generate([question := new_prompt(40)], 5 * CHUNK)
    engine.forget()
    before = engine.metrics()["loaded_bytes"]
    results = engine.generate([question + answer.tokens])
    assert_same_output(results, oracle.generate([question + answer.tokens]))
    assert results[0].cached == 5 * CHUNK + 39
    blocks = (6 * CHUNK + WINDOW + BLOCK) // BLOCK  # The window and the hit end inside a block.
    assert engine.metrics()["loaded_bytes"] - before == blocks * BLOCK * 2 * 2 * HIDDEN * 4

    other = start_engine(gemma, pool_name, async_scheduling=True)
    check_chat([engine, other], oracle, [40, 13, 100, 3])
    check_that_a_chat_needs_its_tails([engine, other], oracle)


def test_it_hits_from_inside_a_multi_connector(twins, llama, module_pool, start_engine):
    from vllm.config import KVTransferConfig

    multi = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": [transfer_config(module_pool)]},
    )
    expected = twins[0].generate([tokens := new_prompt(200)])
    results = start_engine(llama, kv_transfer_config=multi).generate([tokens])
    assert results[0].cached == 3 * CHUNK
    assert_same_output(results, expected)
