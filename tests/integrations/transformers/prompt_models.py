"""Tiny models with random weights, and a way to serve a prompt through a PromptCache."""

import inspect

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# The releases that run on Python 3.10 have the older name.
_FORWARD = inspect.signature(transformers.LlamaForCausalLM.forward)
CACHE = "cache" if "cache" in _FORWARD.parameters else "past_key_values"
CHUNK = 8
SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # Large enough for the context to decide each token.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "gemma2": {"head_dim": 8, "sliding_window": 6},
    "mistral": {"sliding_window": 6},
    "deepseek_v3": {**LATENT, "v_head_dim": 6, "num_key_value_heads": 4},
}


def tiny(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(length, seed=0):
    return torch.randint(1, 100, (1, length), generator=torch.Generator().manual_seed(seed))


def generate(model, input_ids, past=None):
    return model.generate(
        input_ids,
        **{CACHE: past},
        max_new_tokens=4,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )


def serve(prompts, model, input_ids):
    """Generate through the cache, compare with a plain run, and return the tokens reused."""
    past = prompts.load(input_ids)
    reused = past.get_seq_length()
    cached, plain = generate(model, input_ids, past), generate(model, input_ids)
    assert torch.equal(cached.sequences, plain.sequences)
    torch.testing.assert_close(cached.logits, plain.logits, atol=1e-3, rtol=1e-3)
    prompts.save(input_ids, past)
    return reused
