"""Under `store_tp_size`, vLLM's real GPU worker stores each head as a rank of its own would.

The stand-in for CUDA has no NCCL, so transformers says what two ranks would hold.
"""

from unittest import mock

import torch
from engines import BLOCK, CHUNK, finish_saves, greedy
from gpu_workers import LENGTH, SMALL, Oracle, check, control
from tiny_models import new_prompt
from transformers import AutoModelForCausalLM

from shmcache._transfer.copier import Copier


def _first_chunks(llm, tokens):
    """Serve a prompt, and return the bytes of its first chunk in each shard."""
    with mock.patch.object(Copier, "save", autospec=True, side_effect=Copier.save) as save:
        llm.generate([{"prompt_token_ids": tokens}], greedy(1), use_tqdm=False)
        finish_saves(llm)
    calls = (call.args for call in save.call_args_list[:2])
    return [client.get(keys[0]) for _, client, _, keys, _ in calls]


def test_each_shard_holds_one_head_and_is_loaded_by_one_launch(llama, pool_name, start_engine):
    options, tokens = {"store_tp_size": 2, "size": "32MiB"}, new_prompt(LENGTH)
    engine = start_engine(llama, pool_name, options, env={"VLLM_KV_CACHE_LAYOUT": "LBNHC"}, **SMALL)
    model = AutoModelForCausalLM.from_pretrained(llama)
    layers = model(torch.tensor([tokens[:CHUNK]])).past_key_values.layers
    kv = torch.stack([torch.cat([layer.keys[0], layer.values[0]], dim=-1) for layer in layers])
    by_head = kv.unflatten(2, (-1, BLOCK)).permute(1, 2, 0, 3, 4)  # Then by block, layer and token.
    for chunk, expected in zip(engine.call(_first_chunks, tokens), by_head, strict=True):
        stored = torch.frombuffer(bytearray(chunk), dtype=torch.float32)
        torch.testing.assert_close(stored, expected.flatten(), atol=1e-3, rtol=1e-3)

    before = engine.call(control, "counts")
    assert check(engine, Oracle(llama), [*tokens[:CHUNK], 1]) == CHUNK
    # Two launches load the chunk, and two save the new tail.
    assert (engine.call(control, "counts") - before)["cuLaunchKernel"] == 4
    assert engine.call(control, "take_violations") == []
