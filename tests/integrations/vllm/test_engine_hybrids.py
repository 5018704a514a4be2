"""Models with recurrent state hit in a second engine, with no setting, and stay exact.

A missing state may change no token, so what these tests rely on is the log probabilities.
"""

from types import SimpleNamespace

import pytest
from engines import (
    Engine,
    assert_same_output,
    check_chat,
    check_that_a_chat_needs_its_tails,
    finish_saves,
    greedy,
    result_of,
)
from model_families import write_family
from tiny_models import new_prompt

from shmcache._transfer.host import HostTransfer

CHUNK = 256  # the default, for the blocks of 32 and 64 tokens that these models get
FAMILIES = {"LFM2": "lfm2", "Mamba2": "granitemoehybrid", "Qwen3.5": "qwen3_5_text"}
# The CPU's rotary kernel makes the output depend on where the steps end.
SETTINGS = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}


@pytest.fixture(scope="module", params=FAMILIES.values(), ids=FAMILIES)
def engines(request, module_pool, tmp_path_factory):
    model = write_family(tmp_path_factory.mktemp("model"), request.param)
    cached = {"options": {"chunk_tokens": None}, "enable_prefix_caching": True, **SETTINGS}
    with (
        Engine(model, module_pool, **cached) as first,
        Engine(model, module_pool, async_scheduling=True, **cached) as second,
        Engine(model, enable_prefix_caching=False, **SETTINGS) as oracle,
    ):
        yield SimpleNamespace(first=first, second=second, oracle=oracle)


def check(engines, engine, tokens, hit, max_tokens=6):
    """The engine takes exactly `hit` tokens from the pool, and answers as the oracle does."""
    engine.forget()
    results = engine.generate([tokens], max_tokens)
    assert_same_output(results, engines.oracle.generate([tokens], max_tokens))
    assert results[0].cached == hit
    return results[0].tokens


def _block_tokens(llm):
    return llm.llm_engine.vllm_config.cache_config.block_size


# The first three lengths surround a chunk's edge, and the others a block's edge inside a chunk.
@pytest.mark.parametrize("length", [511, 512, 513, 319, 320, 321])
def test_a_second_engine_resumes_from_the_last_state_before_the_prompts_end(engines, length):
    tokens = new_prompt(length)
    check(engines, engines.first, tokens, 0)
    block = engines.first.call(_block_tokens)
    check(engines, engines.second, tokens, (length - 1) // block * block)


def test_the_next_turn_of_a_chat_resumes_where_the_last_one_stopped(engines):
    check_chat([engines.first, engines.second], engines.oracle, [40, 13, CHUNK, 3])


def test_these_tests_would_notice_a_tail_that_was_left_out(engines):
    check_that_a_chat_needs_its_tails([engines.first, engines.second], engines.oracle)


def _generate_with(llm, tokens, max_tokens, **settings):
    sampling = greedy(max_tokens, **settings)
    (output,) = llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)
    finish_saves(llm)
    return result_of(output), output.kv_transfer_params


def test_a_state_is_right_after_a_stop_token_with_a_step_in_flight(engines):
    answer = engines.oracle.generate([tokens := new_prompt(50)])[0].tokens
    stopped, _ = engines.second.call(_generate_with, tokens, 30, stop_token_ids=[answer[3]])
    chat = tokens + stopped.tokens
    check(engines, engines.first, chat + new_prompt(2), len(chat))


def test_a_decode_engine_computes_only_the_last_token(engines):
    tokens = new_prompt(CHUNK + 45)
    hand_over = {"kv_transfer_params": {"do_remote_decode": True}}
    first, _ = engines.second.call(_generate_with, tokens, 1, extra_args=hand_over)
    assert check(engines, engines.first, tokens, len(tokens) - 1)[:1] == first.tokens


def test_a_system_prompt_gets_a_checkpoint_once_two_engines_have_seen_it(engines):
    system = new_prompt(CHUNK + 40)
    for engine, hit in [(engines.first, 0), (engines.second, 0), (engines.first, CHUNK)]:
        check(engines, engine, system + new_prompt(CHUNK), hit)


def _leave_out_next_state(llm):
    load = HostTransfer.load

    def load_attention_only(self, cache, keys, *rest):
        if self.kv.dtype != "int8":  # vLLM hands a connector each state as bytes
            return load(self, cache, keys, *rest)
        HostTransfer.load = load
        return len(keys)

    HostTransfer.load = load_attention_only


def test_these_tests_would_notice_a_state_that_was_left_out(engines):
    expected = engines.first.generate([tokens := new_prompt(CHUNK + 2)])
    engines.second.call(_leave_out_next_state)
    results = engines.second.generate([tokens])
    assert results[0].cached == CHUNK
    with pytest.raises(AssertionError):
        assert_same_output(results, expected)
