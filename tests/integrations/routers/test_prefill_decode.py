"""The example of prefill to decode, with a real `vllm-router` and two real `vllm serve`."""

import prefill_decode


def test_the_decode_engine_loads_all_but_the_last_token_and_gives_the_same_output(pool_name):
    routed, direct, loaded = prefill_decode.run(prefill_decode.MODEL, pool_name)
    assert loaded == len(routed.prompt_tokens) - 1 >= 768
    assert routed.tokens == direct.tokens
