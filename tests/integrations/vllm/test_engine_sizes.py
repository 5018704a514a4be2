"""Real engines of one rank and of two share KV under `store_tp_size`."""

from engines import (
    CHUNK,
    assert_same_output,
    check_boundaries,
    check_chat,
    finish_saves,
    greedy,
    result_of,
)
from test_engine_weights import _update
from tiny_models import WINDOW, new_prompt


def _serve_half(llm, tokens, new_tokens, params):
    """What a proxy for separate prefill and decode asks of an engine."""
    sampling = greedy(new_tokens, extra_args={"kv_transfer_params": params})
    (output,) = llm.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
    finish_saves(llm)
    return result_of(output), output.kv_transfer_params


def test_one_rank_and_two_share_both_ways(gemma, pool_name, start_engine):
    """The model has layers of full attention, and layers with a sliding window."""
    options = {"store_tp_size": 2, "size": "64MiB"}
    one, two = (start_engine(gemma, pool_name, options, tensor_parallel_size=n) for n in (1, 2))
    oracle = start_engine(gemma, enable_prefix_caching=False)
    for first, second in ((one, two), (two, one)):
        check_boundaries(first, second, oracle, [WINDOW + CHUNK + 5], block=2 * CHUNK)
        check_chat([first, second], oracle, [CHUNK + 9, 3, WINDOW])

        tokens = new_prompt(2 * CHUNK + 9)
        _, params = first.call(_serve_half, tokens, 1, {"do_remote_decode": True})
        result, _ = second.call(_serve_half, tokens, 6, params)
        assert result.cached == len(tokens) - 1
        assert_same_output([result], oracle.generate([tokens]))

    one.call(_update, "write", 1)
    for first, second in ((one, two), (two, one)):
        first.generate([tokens := new_prompt(CHUNK + 9)])
        assert second.generate([tokens])[0].cached == 0
