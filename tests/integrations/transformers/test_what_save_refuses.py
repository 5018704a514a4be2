"""`save` stores only KV that belongs to its tokens, however the cache was filled."""

import copy
import pickle

import pytest
from prompt_models import CACHE, generate, prompt, serve, tiny, torch, transformers

# The repetition gives prompt lookup something to propose.
PROMPT = prompt(10).repeat(1, 5)[:, :43]


def forward(model, input_ids, past, **arguments):
    with torch.no_grad():
        model(input_ids, **{CACHE: past}, **arguments)


def assert_pool_is_right(prompts, model, input_ids, tokens):
    """The pool holds just `tokens` tokens of this sequence, with the KV of a plain pass."""
    loaded = prompts.load(torch.cat([input_ids, prompt(1)], 1))
    assert loaded.get_seq_length() == tokens
    plain = transformers.DynamicCache()
    forward(model, input_ids, plain)
    for got, right in zip(loaded.layers, plain.layers, strict=bool(tokens)):
        torch.testing.assert_close(got.keys, right.keys[:, :, :tokens], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(got.values, right.values[:, :, :tokens], atol=1e-3, rtol=1e-3)


def run(model, past, **settings):
    return model.generate(PROMPT, **{CACHE: past}, max_new_tokens=14, do_sample=False, **settings)


@pytest.mark.parametrize(
    "settings",
    [lambda: {"prompt_lookup_num_tokens": 4}, lambda: {"assistant_model": tiny(seed=1)}],
    ids=["prompt lookup", "assistant"],
)
def test_a_prompt_that_was_fed_again_after_a_hit_is_refused(connect, pool, settings):
    model = tiny()
    prompts = connect(model)
    serve(prompts, model, PROMPT[:, :17])
    past = prompts.load(PROMPT)
    run(model, past, **settings())
    with pytest.raises(ValueError, match="from position 16 on .* assisted decoding"):
        prompts.save(PROMPT, past)
    assert_pool_is_right(prompts, model, PROMPT, 16)


@pytest.mark.parametrize("kind", ["llama", "mpt"])
def test_with_use_cache_off_the_prompt_is_saved_and_the_reply_is_refused(connect, pool, kind):
    model = tiny(kind)
    prompts = connect(model)
    past = prompts.load(PROMPT)
    output = run(model, past, use_cache=False)
    with pytest.raises(ValueError, match="from position 43 on does not line up"):
        prompts.save(output, past)
    assert_pool_is_right(prompts, model, output, 40)


@pytest.mark.parametrize(
    "settings", [{"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 7}], ids=str
)
def test_other_ways_to_generate_are_saved_as_they_are(connect, pool, caplog, settings):
    model = tiny()
    prompts = connect(model)
    past = prompts.load(PROMPT)
    output = run(model, past, **settings)
    assert prompts.save(output, past) == 56
    assert "computes the KV again" not in caplog.text
    assert_pool_is_right(prompts, model, output, 56)


def test_a_pad_token_that_generate_masked_is_refused(connect, pool):
    model = tiny()
    prompts, padded = connect(model), prompt(20)
    padded[0, 3] = model.config.pad_token_id
    past = prompts.load(padded)
    generate(model, padded, past)
    with pytest.raises(ValueError, match="hides the pad token"):
        prompts.save(padded, past)
    assert pool.stats().chunks == 0


def test_a_reply_that_the_model_did_not_make_is_refused(connect, pool):
    model = tiny()
    prompts = connect(model)
    past = prompts.load(PROMPT)
    edited = run(model, past)
    edited[0, 50] ^= 1
    with pytest.raises(ValueError, match="from position 50 on .* another prompt or reply"):
        prompts.save(edited, past)
    assert_pool_is_right(prompts, model, edited, 48)


def other_model(model, past):
    forward(tiny(seed=1), PROMPT, past)


def other_tokens(model, past):
    forward(model, prompt(43, seed=1), past)


def other_tokens_unseen(model, past):
    forward(model, PROMPT, past)
    past.crop(-40)
    forward(model.forward, prompt(40, seed=1), past)


def shifted_positions(model, past):
    forward(model, PROMPT, past, position_ids=torch.arange(5, 48)[None])


def other_embeddings(model, past):
    forward(model, None, past, inputs_embeds=torch.randn(1, 43, 32))


def mask_that_looks_ahead(model, past):
    forward(model, PROMPT, past, attention_mask=torch.ones(1, 1, 43, 43, dtype=torch.bool))


def dropout(model, past):
    forward(model.train(), PROMPT, past)
    model.eval()


def written_in_place(model, past):
    forward(model, PROMPT, past)
    past.layers[1].values.zero_()


def replaced(model, past):
    forward(model, PROMPT, past)
    past.layers[1].keys = past.layers[1].keys.flip(2)


@pytest.mark.parametrize(
    "fill",
    [
        *(other_model, other_tokens, other_tokens_unseen, shifted_positions, other_embeddings),
        *(mask_that_looks_ahead, dropout, written_in_place, replaced),
    ],
)
def test_kv_that_a_plain_pass_would_not_give_is_refused(connect, pool, fill):
    model = tiny(attention_dropout=0.5)
    prompts = connect(model)
    past = prompts.load(PROMPT)
    fill(model, past)
    with pytest.raises(ValueError, match="from position 0 on does not line up"):
        prompts.save(PROMPT, past)
    assert pool.stats().chunks == 0


def test_right_kv_that_was_made_out_of_sight_is_checked_and_saved(connect, pool, caplog):
    model = tiny()
    early = model(PROMPT[:, :20], use_cache=True)[CACHE]
    prompts = connect(model)
    assert prompts.save(PROMPT, early) == 16
    assert "computes the KV again" in caplog.text

    past = copy.deepcopy(prompts.load(PROMPT[:, :30]))
    forward(model, PROMPT[:, 16:30], past)
    assert prompts.save(PROMPT, past) == 24

    past = prompts.load(PROMPT)
    forward(model, None, past, inputs_embeds=model.get_input_embeddings()(PROMPT[:, 24:]))
    assert prompts.save(PROMPT, past) == 40
    assert_pool_is_right(prompts, model, PROMPT, 40)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_that_the_model_made_and_the_user_cropped_needs_no_check(
    connect, pool, caplog, mode
):
    model = tiny()
    prompts = connect(model)
    with mode():
        past = model(torch.cat([PROMPT[:, :10], prompt(9, seed=1)], 1), use_cache=True)[CACHE]
        past.crop(-9)
        model(PROMPT[:, 10:], **{CACHE: past})
    assert prompts.save(PROMPT, past) == 40
    assert "computes the KV again" not in caplog.text
    assert_pool_is_right(prompts, model, PROMPT, 40)


def test_kv_from_a_longer_sequence_under_dynamic_rope_is_refused_after_a_crop(connect, pool):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = tiny(max_position_embeddings=24, rope_parameters=rope)
    prompts, past = connect(model), transformers.DynamicCache()
    forward(model, PROMPT, past)
    past.crop(-23)
    with pytest.raises(ValueError, match="once reached 24 tokens"):
        prompts.save(PROMPT, past)
    assert pool.stats().chunks == 0


def test_a_window_that_only_the_cache_enforces_is_kept(connect, pool):
    torch.manual_seed(0)
    config = transformers.MoshiConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=2,
        ffn_dim=32,
        num_attention_heads=4,
        sliding_window=24,
        initializer_range=0.3,
    )
    model = transformers.MoshiForCausalLM(config).eval()
    prompts = connect(model)
    assert [serve(prompts, model, PROMPT[:, :n]) for n in (18, 23, 43, 43)] == [0, 16, 0, 0]


def test_the_model_can_be_copied_and_is_left_without_hooks(connect, pool):
    model = tiny()
    prompts = connect(model)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin.load_state_dict(tiny(seed=1).state_dict())
    past = prompts.load(PROMPT)
    forward(twin, PROMPT, past)
    with pytest.raises(ValueError, match="could not see"):
        prompts.save(PROMPT, past)
    prompts.close()
    assert not model._forward_hooks and not model._forward_pre_hooks
