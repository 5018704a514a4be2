"""PromptCache with tiny random-weight models: a cached run equals an uncached one."""

import subprocess
import sys
from pathlib import Path

import pytest
from compatibility import released
from disk_pool import pool_on_disk
from pages import code_blocks
from prompt_models import (
    ARCHITECTURES,
    CACHE,
    CHUNK,
    generate,
    prompt,
    serve,
    tiny,
    torch,
    transformers,
)
from support import eventually


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_another_copy_of_the_model_reuses_the_prompt_with_equal_output(connect, pool, kind):
    first, second = (tiny(kind, **ARCHITECTURES[kind]) for _ in range(2))
    assert serve(connect(first), first, prompt(29)) == 0
    assert serve(connect(second), second, prompt(29)) == 24


def test_only_the_shared_prefix_is_reused_and_one_token_is_left_to_compute(connect, pool):
    model = tiny()
    prompts = connect(model)
    serve(prompts, model, prompt(32))
    assert serve(prompts, model, prompt(32)) == 24
    assert serve(prompts, model, torch.cat([prompt(32)[:, :19], prompt(20, seed=1)], 1)) == 16
    assert serve(prompts, model, prompt(3)) == 0


def test_a_saved_reply_is_reused_by_the_next_turn(connect, pool):
    model = tiny()
    prompts = connect(model)
    past = prompts.load(prompt(14)[0].tolist())
    conversation = generate(model, prompt(14), past).sequences
    assert prompts.save(conversation, past) == 16
    assert serve(prompts, model, torch.cat([conversation, prompt(5, seed=1)], 1)) == 16


def test_bfloat16_kv_comes_back_bit_for_bit(connect, pool):
    model = tiny().to(torch.bfloat16)
    prompts = connect(model)
    past = prompts.load(prompt(17))
    model(prompt(17), **{CACHE: past})
    prompts.save(prompt(17), past)
    for saved, loaded in zip(past.layers, prompts.load(prompt(17)).layers, strict=True):
        assert torch.equal(loaded.keys, saved.keys[:, :, :16])
        assert torch.equal(loaded.values, saved.values[:, :, :16])


def with_one_weight_changed():
    model = tiny()
    model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
    return model


def with_rounded_rope():
    model = tiny()
    model.model.rotary_emb.bfloat16().float()
    return model


@pytest.mark.parametrize(
    "other",
    [
        with_one_weight_changed,
        with_rounded_rope,
        lambda: tiny(rms_norm_eps=0.1),
        lambda: tiny().half(),
    ],
    ids=["weights", "buffers", "config", "dtype"],
)
def test_kv_of_another_model_is_a_miss(connect, pool, other):
    model = tiny()
    serve(connect(model), model, prompt(20))
    assert connect(other()).load(prompt(20)).get_seq_length() == 0


def test_kv_of_a_kernel_that_ignores_the_softcap_is_a_miss(connect, pool):
    settings = {**ARCHITECTURES["gemma2"], "attn_logit_softcapping": 0.5}
    default, eager = (tiny("gemma2", **settings) for _ in range(2))
    eager.set_attn_implementation("eager")
    # transformers 5.19 defaults to a kernel that ignores the cap, and 5.27 to the eager one.
    hit = {"sdpa": 0, "eager": 16}[default.config._attn_implementation]
    assert [serve(connect(model), model, prompt(20)) for model in (default, eager)] == [0, hit]


def test_weights_version_stands_for_the_weights(connect, pool):
    model = tiny()
    serve(connect(model, weights_version="a"), model, prompt(20))
    assert connect(tiny(), weights_version="a").load(prompt(20)).get_seq_length() == 16
    assert connect(tiny(), weights_version="b").load(prompt(20)).get_seq_length() == 0
    with pytest.raises(ValueError, match="as a str"):
        connect(model, weights_version=1.10)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
            "original_max_position_embeddings": 32,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_kv_that_depends_on_the_prompts_length_is_not_shared(connect, pool, rope):
    model = tiny(max_position_embeddings=32, rope_parameters={"rope_theta": 100.0, **rope})
    prompts, long = connect(model), prompt(60)
    past = prompts.load(long)
    generate(model, long, past)
    assert prompts.save(long, past) == 0
    assert [serve(prompts, model, long[:, :20]) for _ in range(2)] == [0, 16]
    assert prompts.load(long).get_seq_length() == 0


def test_without_a_pool_the_model_runs_uncached(connect):
    model = tiny()
    prompts = connect(model)
    assert [serve(prompts, model, prompt(20)) for _ in range(2)] == [0, 0]


def test_a_new_pool_gets_the_prompt_from_the_disk_tier(connect, pool_name, tmp_path):
    model = tiny()
    with pool_on_disk(pool_name, tmp_path):
        serve(connect(model), model, prompt(29))
    with pool_on_disk(pool_name, tmp_path):
        prompts = connect(model)
        eventually(lambda: prompts.load(prompt(29)).get_seq_length() == 24, 60)
        assert serve(prompts, model, prompt(29)) == 24


def test_no_engine_is_imported_until_its_integration_is():
    code = "import sys, shmcache, shmcache.cli, shmcache.integrations; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "shmcache._client.cache" in modules
    assert not {"lmcache", "sglang", "torch", "transformers"} & set(modules)


def test_a_model_that_changed_is_refused(connect, pool):
    model = tiny()
    prompts = connect(model)
    model.load_state_dict(tiny(seed=1).state_dict())
    with pytest.raises(ValueError, match="has changed"):
        prompts.load(prompt(20))


@pytest.mark.parametrize("version", [None, "a"])
@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_a_write_that_torch_does_not_count_is_refused(connect, pool, version, in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        model = tiny()
        prompts = connect(model, weights_version=version)
        past = prompts.load(prompt(20))
        model.model.layers[1].self_attn.k_proj.weight.data.mul_(1.01)
        generate(model, prompt(20), past)
    with pytest.raises(ValueError, match="has changed"):
        prompts.save(prompt(20), past)
    with pytest.raises(ValueError, match="has changed"):
        prompts.load(prompt(20))


def test_kv_that_is_not_finite_is_not_shared(connect, pool, caplog):
    model, tokens = tiny(), prompt(30)
    prompts = connect(model)
    past = prompts.load(tokens)
    generate(model, tokens, past)
    past.layers[1].values.data[0, 1, CHUNK + 3, 2] = torch.nan
    assert prompts.save(tokens, past) == CHUNK
    assert serve(prompts, model, tokens) == CHUNK
    assert "a NaN or an infinity" in caplog.text


def test_a_model_with_a_hook_shares_only_under_a_name(connect, pool):
    model = tiny()
    plain, named = connect(model), connect(model, weights_version="steered")
    serve(plain, model, prompt(20))
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1):
        assert [serve(plain, model, prompt(30)) for _ in range(2)] == [0, 0]
        assert [serve(named, model, prompt(30)) for _ in range(2)] == [0, 24]
        past = plain.load(prompt(30))
        generate(model, prompt(30), past)
    with pytest.raises(ValueError, match="ran with the hook"):
        plain.save(prompt(30), past)
    assert serve(plain, model, prompt(30)) == 16


def test_a_hook_on_all_modules_counts_as_the_models_own(connect, pool):
    model = tiny()
    prompts, mlp = connect(model), model.model.layers[0].mlp
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output + 1 if module is mlp else None
    ):
        serve(prompts, model, prompt(20))
    assert pool.stats().chunks == 0


def test_kv_is_not_saved_under_the_tokens_of_another_prompt(connect, pool):
    model = tiny()
    prompts = connect(model)
    past = prompts.load(prompt(20))
    output = generate(model, prompt(20), past).sequences
    for other in (prompt(20, seed=1), output[:, 10:]):
        with pytest.raises(ValueError, match="another prompt"):
            prompts.save(other, past)
    assert pool.stats().chunks == 0


def test_a_longer_prompt_adds_to_the_chunks_of_a_shorter_one(connect, pool):
    model = tiny()
    prompts = connect(model)
    assert [serve(prompts, model, prompt(50)[:, :n]) for n in (20, 50, 50)] == [0, 16, 48]
    assert pool.stats().stores == 6


def test_kv_that_is_not_one_whole_sequence_is_refused(connect, pool):
    model = tiny("mistral", sliding_window=6)
    prompts = connect(model)
    with pytest.raises(ValueError, match="one sequence"):
        prompts.load(prompt(20).repeat(2, 1))
    with pytest.raises(ValueError, match="every token"):
        prompts.save(prompt(20), generate(model, prompt(20))[CACHE])
    with pytest.raises(TypeError, match="what load returned"):
        prompts.save(prompt(20), None)
    assert pool.stats().chunks == 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny().train(), "training mode"),
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "only full and sliding"),
        (lambda: tiny(is_encoder_decoder=True), "not a text-only decoder"),
        (lambda: tiny(is_causal=False), "attends to later tokens"),
    ],
)
def test_a_model_whose_kv_cannot_be_shared_is_refused(connect, model, message):
    with pytest.raises(ValueError, match=message):
        connect(model())


def test_the_example_in_the_manual_reuses_its_prompt(pool, pool_name, monkeypatch):
    class Tokenizer:
        def __call__(self, text, return_tensors):
            ids = torch.tensor([[byte % 99 + 1 for byte in text.encode()[:600]]])
            return transformers.BatchEncoding({"input_ids": ids})

        def decode(self, tokens):
            return str(tokens.tolist())

    monkeypatch.setenv("SHMCACHE_POOL", pool_name)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: tiny()
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
    first, second = {}, {}
    for run in (first, second):
        exec(
            code_blocks("engines/transformers.md", "python")[0].replace("cache=", f"{CACHE}="), run
        )
    assert (first["reused"], second["reused"]) == (0, 512)
    assert torch.equal(first["output"], second["output"])


def save_with_the_release(pool_name, here):
    import sys

    sys.path.insert(0, here)
    from prompt_models import CHUNK, prompt, serve, tiny

    from shmcache.integrations.transformers import PromptCache

    model = tiny()
    for version in (None, "a"):
        with PromptCache(model, pool_name, chunk_tokens=CHUNK, weights_version=version) as prompts:
            serve(prompts, model, prompt(29))


def test_what_the_release_saved_still_hits(connect, pool, pool_name):
    released.call(save_with_the_release, pool_name, str(Path(__file__).parent))
    model = tiny()
    for version in (None, "a"):
        assert serve(connect(model, weights_version=version), model, prompt(29)) == 24


def test_the_namespace_is_the_one_under_which_kv_is_stored(connect, pool, monkeypatch):
    model = tiny()
    # These two change with each release of transformers, whose KV is then kept apart.
    monkeypatch.setattr("transformers.__version__", "5.0.0")
    monkeypatch.setattr(type(model.config), "to_dict", lambda config: {"hidden_size": 1})
    serve(connect(model, weights_version="a"), model, prompt(29))
    assert [space.name for space in pool.stats().namespaces if space.chunks] == [
        "transformers/llama/a98e79933ecec74751dedc29"
    ]
