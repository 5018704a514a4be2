"""Real engines share the KV of the weights that they loaded, whatever the paths lead to now."""

import itertools
import shutil

import pytest
from engines import CHUNK, Engine, assert_same_output
from tiny_models import prompt, write_adapter

import shmcache

HIT = 2 * CHUNK
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def engines(llama, module_pool, tmp_path_factory):
    """Two engines, on two copies of one model in folders with different names."""
    copy = shutil.copytree(llama, tmp_path_factory.mktemp("copies") / "renamed")
    with (
        Engine(llama, module_pool, enable_lora=True, max_cpu_loras=2) as first,
        Engine(str(copy), module_pool, enable_lora=True, max_cpu_loras=2) as second,
    ):
        for engine in (first, second):
            engine.forget()  # Both have started before a test makes any folder.
        yield first, second


@pytest.fixture
def tokens():
    return prompt(HIT + 5, f"identity {next(_numbers)}")


def lora(path, number=None, **options):
    from vllm.lora.request import LoRARequest

    return LoRARequest("tuned", number or next(_numbers), str(path), **options)


def _add_lora(llm, request):
    """This is what /v1/load_lora_adapter calls."""
    return llm.llm_engine.add_lora(request)


def _remove_lora(llm, number):
    return llm.llm_engine.remove_lora(number)


def run(engine, tokens, request=None):
    engine.forget()
    (result,) = engine.generate([tokens], lora_request=request)
    return result


def check_hit(result, computed):
    assert (computed.cached, result.cached) == (0, HIT)
    assert_same_output([result], [computed])


def test_copies_of_a_model_share(engines, tokens):
    computed = run(engines[0], tokens)
    check_hit(run(engines[1], tokens), computed)


def test_an_adapter_that_is_loaded_into_both_running_engines_shares(engines, tokens, tmp_path):
    requests = [lora(write_adapter(tmp_path / name, seed=1)) for name in ("here", "there")]
    for engine, request in zip(engines, requests, strict=True):
        engine.call(_add_lora, request)
    computed = run(engines[0], tokens, requests[0])
    check_hit(run(engines[1], tokens, requests[1]), computed)


def move_the_link(folder):
    (folder / "live").unlink()
    (folder / "live").symlink_to("v2")


def rename_the_folders(folder):
    (folder / "v1").rename(folder / "old")
    (folder / "v2").rename(folder / "v1")


@pytest.mark.parametrize("replace", [move_the_link, rename_the_folders])
def test_an_adapter_is_what_was_loaded_and_not_what_its_path_holds(
    engines, tokens, tmp_path, replace
):
    first, second = engines
    for name, seed in (("v1", 1), ("v2", 2), ("copy of v1", 1)):
        write_adapter(tmp_path / name, seed=seed)
    (tmp_path / "live").symlink_to("v1")
    live = lora(tmp_path / "live")
    first.call(_add_lora, live)
    replace(tmp_path)
    second.call(_add_lora, live)
    one, two = run(first, tokens, live), run(second, tokens, live)
    assert (one.cached, two.cached) == (0, 0) and one.tokens != two.tokens
    check_hit(run(second, tokens, lora(tmp_path / "copy of v1")), one)

    first.call(_remove_lora, live.lora_int_id)  # As after an eviction, it reads the path again.
    check_hit(run(first, tokens, live), two)


def test_an_adapter_that_is_loaded_in_place_changes_its_keys(engines, tokens, tmp_path):
    first, second = engines
    request = lora(write_adapter(tmp_path, seed=1))
    one = run(first, tokens, request)
    write_adapter(tmp_path, seed=2)
    two = run(second, tokens, request)
    assert two.cached == 0 and one.tokens != two.tokens
    first.call(_add_lora, lora(tmp_path, request.lora_int_id, load_inplace=True))
    check_hit(run(first, tokens, request), two)


def test_mla_on_a_processor_that_cannot_reuse_a_prefix_loads_nothing(
    start_engine, module_pool, tokens, tmp_path
):
    from transformers import DeepseekV2Config

    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 512, "q_lora_rank": None}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = DeepseekV2Config(**sizes, **heads, num_hidden_layers=1, first_k_dense_replace=1)
    config.architectures = ["DeepseekV2ForCausalLM"]
    config.save_pretrained(tmp_path)
    backend = {"attention_backend": "CPU_MLA", "block_size": 16}
    engine = start_engine(str(tmp_path), module_pool, load_format="dummy", **backend)
    assert [engine.generate([tokens], max_tokens=1)[0].cached for _ in range(2)] == [0, 0]
    with shmcache.attach(module_pool) as cache:
        warnings = [space.fields.get("_warning", "") for space in cache.stats().namespaces]
    assert any(warning.endswith("MLA on this processor") for warning in warnings)
