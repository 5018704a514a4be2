"""Real engines run the connector inside a `MultiConnector`, beside real NIXL in either order."""

import contextlib

from engines import CHUNK, Engine, assert_same_output, finish_saves, greedy, result_of
from engines import transfer_config as ours
from serving import free_port
from tiny_models import new_prompt, write_model
from vllm.config import KVTransferConfig

import shmcache

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
HIT = 3 * CHUNK


def start(model, *children):
    multi = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": list(children)},
    )
    # NIXL's telemetry stays on, as vLLM fails a transfer without it. It never leaves the process.
    loopback = {
        "UCX_TLS": "self,sm,tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    return Engine(model, kv_transfer_config=multi, env=loopback)


def _request(llm, tokens, max_tokens, params):
    sampling = greedy(max_tokens)
    sampling.extra_args = {"kv_transfer_params": params}
    (output,) = llm.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
    return result_of(output), output.kv_transfer_params


def test_the_pool_serves_plain_requests_and_nixl_a_hand_over(pool_name, tmp_path):
    model = write_model(tmp_path / "llama")
    with contextlib.ExitStack() as stack:
        stack.enter_context(shmcache.create(pool_name, size="64MiB", min_chunk="16KiB"))
        prefill = stack.enter_context(start(model, ours(pool_name), NIXL))
        decode = stack.enter_context(start(model, NIXL, ours(pool_name)))
        for writer, reader in ((prefill, decode), (decode, prefill)):
            expected = writer.generate([tokens := new_prompt(HIT + 8)])
            results = reader.generate([tokens])
            assert (expected[0].cached, results[0].cached) == (0, HIT)
            assert_same_output(results, expected)

        # The pool has this prompt too, but the decode engine must leave its load to NIXL.
        expected = prefill.generate([tokens := new_prompt(HIT + 8)])
        _, params = prefill.call(_request, tokens, 1, {"do_remote_decode": True})
        assert params["do_remote_prefill"]
        result, _ = decode.call(_request, tokens, 6, params)
        decode.call(finish_saves)
        assert_same_output([result], expected)
        metrics = decode.metrics()
        assert metrics["hit_tokens"] == HIT  # Those were for the first plain request.
        assert metrics["external_prefix_cache_hits"] - HIT >= len(tokens) - 1
