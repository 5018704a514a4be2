"""On real engines, no update of the weights and no NaN ever gives another engine a wrong answer."""

import numpy as np
import pytest
import torch
from engines import CHUNK, Engine, assert_same_output
from model_families import IMAGE_PIXELS, IMAGE_TOKEN, write_llava
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import HIDDEN, new_prompt, write_model

NORM = "model.layers.0.input_layernorm.weight"
LENGTH, HIT = 2 * CHUNK + 5, 2 * CHUNK


@pytest.fixture(scope="module")
def engines(llama, module_pool):
    """Two engines that get updates, and one that never does."""
    transfers = {"weight_transfer_config": {"backend": "ipc"}}
    with (
        Engine(llama, module_pool) as learner,
        Engine(llama, module_pool, **transfers) as follower,
        Engine(llama, module_pool) as twin,
    ):
        yield learner, follower, twin


def ask(engine, tokens, **settings):
    return engine.generate([{"prompt_token_ids": tokens, **settings}], 2)[0]


def check(engine, tokens, hit):
    """The engine hits so many tokens, and answers as it does when nothing can hit."""
    result = ask(engine, tokens)
    assert_same_output([result], [ask(engine, tokens, cache_salt=str(new_prompt(5)))])
    assert (result.cached >= HIT) if hit else not result.cached
    return result


def _update(llm, route, seed):
    """With no seed, the weight goes back to that of the files."""
    noise = torch.randn(HIDDEN, generator=torch.Generator().manual_seed(seed or 0))
    weight = 1 + noise * (0.3 if seed else 0)

    def change(model):
        if route == "load_weights":
            model.load_weights([(NORM, weight)])
        else:
            dict(model.named_parameters())[NORM].data.copy_(weight)

    llm.apply_model(change)


@pytest.mark.parametrize("reset", [None, "own cache", "connector"])
@pytest.mark.parametrize("route", ["load_weights", "write"])
def test_only_engines_with_the_same_weights_share(engines, route, reset):
    learner, follower, twin = engines
    old, new = new_prompt(LENGTH), new_prompt(LENGTH)
    original = check(twin, old, hit=False)
    check(learner, old, hit=True)
    for engine in (learner, follower):
        engine.call(_update, route, 1)
        if reset:
            engine.forget(pool_too=reset == "connector")
    assert check(learner, old, hit=False).logprobs != original.logprobs
    check(follower, old, hit=True)
    check(learner, new, hit=False)
    check(twin, new, hit=False)

    for engine in (learner, follower):
        engine.call(_update, route, None)
    assert_same_output([check(follower, old, hit=True)], [original])


def _reload(llm, path, through_the_runner):
    if through_the_runner:
        llm.collective_rpc(lambda worker: worker.model_runner.reload_weights(weights_path=path))
    else:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


@pytest.mark.parametrize("through_the_runner", [False, True], ids=["worker", "runner"])
def test_a_reload_is_noticed_with_no_reset(engines, llama, tmp_path, through_the_runner):
    learner, _, twin = engines
    # This model differs from the first only in a weight that the kernels for CPUs may hide.
    other, weights = write_model(tmp_path), load_file(f"{llama}/model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"][5] += 0.5
    save_file(weights, tmp_path / "model.safetensors")
    old, new = new_prompt(LENGTH), new_prompt(LENGTH)
    ask(twin, old)
    learner.call(_reload, other, through_the_runner)
    assert [ask(learner, old).cached, ask(learner, new).cached, ask(twin, new).cached] == [0, 0, 0]
    learner.call(_reload, llama, through_the_runner)
    assert ask(learner, new).cached >= HIT


def _spoil_one_value(llm, layer, token):
    """This stands for a faulty kernel or card: one value, in one forward pass."""

    def install(model):
        def spoil(module, inputs, output):
            hook.remove()
            output[..., token, 0] = float("nan")

        hook = model.model.layers[layer].mlp.register_forward_hook(spoil)

    llm.apply_model(install)


@pytest.mark.parametrize("chunk", [0, 1])
def test_a_nan_stays_in_its_engine(engines, uncached, chunk):
    faulty, _, twin = engines
    tokens, before = new_prompt(LENGTH), faulty.metrics()["not_finite"]
    faulty.call(_spoil_one_value, 0, chunk * CHUNK + 3)
    ask(faulty, tokens)
    faulty.forget()
    assert faulty.metrics()["not_finite"] > before
    result = ask(twin, tokens)
    assert result.cached == chunk * CHUNK
    assert_same_output([result], [ask(uncached, tokens)])


def _update_while_asleep(llm):
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    _update(llm, "load_weights", 1)
    llm.wake_up(tags=["kv_cache"])


def test_an_update_before_the_first_request_reaches_no_twin(
    engines, llama, module_pool, start_engine
):
    learner, tokens = start_engine(llama, module_pool), new_prompt(LENGTH)
    learner.call(_update_while_asleep)
    check(learner, tokens, hit=False)
    check(engines[2], tokens, hit=False)


def _train_encoder(llm):
    def change(model):
        for name, parameter in model.named_parameters():
            if "vision_tower" in name:
                noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
                parameter.data.add_(noise * 0.3)

    llm.apply_model(change)


def test_kv_of_an_image_that_earlier_weights_encoded_is_not_shared(
    module_pool, start_engine, tmp_path
):
    model, settings = write_llava(tmp_path), {"skip_tokenizer_init": False}
    learner, follower = (start_engine(model, module_pool, **settings) for _ in range(2))
    text = [token % IMAGE_TOKEN for token in new_prompt(LENGTH)]
    pixels = np.random.default_rng(0).integers(256, size=(IMAGE_PIXELS, IMAGE_PIXELS, 3))
    tokens = [*text[:9], IMAGE_TOKEN, *text[9:]]
    image = {"multi_modal_data": {"image": Image.fromarray(pixels.astype(np.uint8))}}
    ask(learner, tokens, **image)
    for engine in (learner, follower):
        engine.call(_train_encoder)
        engine.forget(pool_too=True)
    ask(learner, tokens, **image)
    computed = ask(follower, tokens, **image)

    learner.forget()  # It may load what the follower has encoded anew.
    loaded = ask(learner, tokens, **image)
    assert (computed.cached, loaded.cached > CHUNK) == (0, True)
    assert_same_output([loaded], [computed])
