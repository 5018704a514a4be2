"""What is refused or warned of at start-up, and the fit with vLLM's base class."""

import subprocess
import sys

import pytest
import torch
from simulated_groups import Full, State
from simulation import Shape, make_config
from vllm.config import PoolerConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1 import kv_cache_interface as kinds

from shmcache.integrations.vllm import register
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm.connector import ShmCacheConnector


@pytest.fixture
def config(llama, pool_name):
    return make_config(llama, pool_name, Shape())


def start(config, spec=None):
    kv_config = Shape().kv_config()
    if spec:
        kv_config.kv_cache_groups.append(Full().describe(Shape(), ["other"], spec))
        kv_config.global_kv_cache_groups = tuple(kv_config.kv_cache_groups)
    return ShmCacheConnector(config, KVConnectorRole.SCHEDULER, kv_config)


@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        ("prefill_context_parallel_size", 2, "context parallelism"),
        ("distributed_executor_backend", "external_launcher", "external_launcher"),
    ],
)
def test_a_parallel_shape_that_cannot_be_served_is_refused_by_name(config, setting, value, name):
    config.parallel_config.world_size = 2
    setattr(config.parallel_config, setting, value)
    with pytest.raises(ValueError, match=f"does not support {name}"):
        start(config)


def test_a_kind_of_kv_that_cannot_be_served_is_refused_with_the_models_name(config):
    spec = kinds.HiddenStateCacheSpec(4, num_kv_heads=1, head_size=2, dtype=torch.half)
    with pytest.raises(ValueError, match=r"does not support .*hidden states.*LlamaForCausalLM"):
        start(config, spec)


def test_an_unknown_kind_of_kv_is_refused_even_if_it_derives_from_a_known_one(config):
    novel = type("NovelSpec", (kinds.MLAAttentionSpec,), {})
    with pytest.raises(ValueError, match="does not support KV of the kind Novel"):
        start(config, novel(4, num_kv_heads=1, head_size=2, dtype=torch.half))


def test_a_hybrid_without_prefix_caching_is_refused_with_the_remedy(simulate):
    with pytest.raises(ValueError, match=r"Mamba state without --enable-prefix-caching.*Qwen3\.5"):
        simulate(Shape((Full(), State()), prefix_caching=False))


@pytest.mark.parametrize(("block", "chunk"), [(16, 256), (256, 256), (48, 288), (2096, 2096)])
def test_the_chunk_size_follows_the_block_size(simulate, block, chunk):
    sim = simulate(Shape(block=block, blocks=4), {"chunk_tokens": None})
    assert sim.side.layout.chunk_tokens == chunk


def test_non_causal_attention_is_refused_by_name(config):
    layer = PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention)
    config.compilation_config.static_forward_context = {"layer": layer}
    with pytest.raises(ValueError, match="does not support non-causal"):
        start(config)


def test_pooling_that_a_hit_would_change_is_refused_by_name(config):
    config.model_config.pooler_config = PoolerConfig(seq_pooling_type="MEAN")
    with pytest.raises(ValueError, match="does not support pooling"):
        start(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_token": 8}, "unknown key 'chunk_token'. Did you mean 'chunk_tokens'"),
        ({"chunk_tokens": 6}, "multiple of the block size, 4. Set it to 8"),
        ({"chunk_tokens": 0}, "'chunk_tokens'.*above zero"),
        ({"chunk_tokens": True}, "'chunk_tokens'.*whole number"),
        ({"size": "lots"}, "'size'.*not a size"),
        ({"staging_size": 128}, "'staging_size'.*no unit"),
        ({"pool": "chat "}, "'pool'.*not 'chat '"),
        ({"pool": ""}, "'pool'.*name or path"),
        ({"weights_version": 1.1}, "'weights_version'.*in quotes"),
        ({"synchronous": "maybe"}, "'synchronous'.*true or false"),
        ({"prefetch_timeout": "nan"}, "'prefetch_timeout'.*0 to 60"),
        ({"prefetch_timeout": "soon"}, "'prefetch_timeout'.*not a time"),
        ({"copy_method": "fast"}, "'copy_method'.*auto, batch, kernel, torch"),
        ({"clear_on_reset": "no"}, "'clear_on_reset'.*true or false"),
    ],
)
def test_a_bad_option_is_an_error_that_names_it(config, options, message):
    config.kv_transfer_config.kv_connector_extra_config = options
    with pytest.raises(ValueError, match=message):
        start(config)


def test_options_may_be_text_as_vllms_dotted_flags_give_them():
    given = {"chunk_tokens": "512", "synchronous": "False", "size": "1 Gi", "pool": None}
    assert Options.parse(given) == Options(chunk_tokens=512, size=1 << 30)
    assert Options.parse({"chunk_tokens": 512.0}).chunk_tokens == 512


def test_registering_twice_is_harmless(config):
    register()
    register()
    assert start(config).role == KVConnectorRole.SCHEDULER


def test_the_plugins_module_imports_neither_torch_nor_vllm():
    code = "import sys, shmcache.integrations.vllm; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
