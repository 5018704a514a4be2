"""Whatever a later vLLM changes, its engine serves: with the cache, or without and saying why."""

import subprocess
import sys

import pytest
import vllm
from daemons import invoke
from simulated_groups import Full
from simulation import CHUNK, Shape, Worker, warning_in
from tiny_models import prompt
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.kv_cache_manager import KVCacheManager

import shmcache
from shmcache.integrations.vllm import _groups, _metrics, _worker
from shmcache.integrations.vllm._scheduler import scheduler
from shmcache.integrations.vllm.connector import ShmCacheConnector

TOKENS = prompt(4 * CHUNK + 1, "versions")
ALL = 4 * CHUNK


@pytest.fixture
def later(monkeypatch, cache):
    """This vLLM stands for a later one, since the newest that was tested is now older."""
    monkeypatch.setattr("shmcache.integrations.vllm._internals.NEWEST_TESTED", (0, 1))


def test_a_later_version_that_passes_every_check_caches_and_says_that_it_is_untested(
    simulate, later, caplog
):
    sim = simulate(options={"size": None})
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    assert f"is untested with vLLM {vllm.__version__}" in caplog.text


def takes_another_argument(self, request, num_computed_tokens, novel=None):
    pass


BREAKS = {
    "has no vllm.lora.utils:get_adapter": lambda patch: patch.delattr(
        "vllm.lora.utils.get_adapter_absolute_path"
    ),
    "KVCacheManager has no evict_blocks": lambda patch: patch.delattr(
        KVCacheManager, "evict_blocks"
    ),
    "KVCacheManager.evict_blocks has other parameters": lambda patch: patch.setattr(
        KVCacheManager, "evict_blocks", lambda self, block_ids, novel: None
    ),
    "changed the hooks get_num_new_matched_tokens": lambda patch: patch.setattr(
        KVConnectorBase_V1, "get_num_new_matched_tokens", takes_another_argument
    ),
    "changed the hooks restore_kv_caches": lambda patch: patch.delattr(
        KVConnectorBase_V1, "restore_kv_caches"
    ),
    "KV of the kind FullAttention": lambda patch: patch.delitem(_groups._KINDS, "FullAttention"),
    "its set-up raised ZeroDivisionError": lambda patch: patch.setattr(
        _worker, "PagedKV", lambda *_: 1 / 0
    ),
    "its set-up raised KeyError": lambda patch: patch.setattr(
        scheduler, "Layout", lambda *_, **__: {}["layout"]
    ),
}


@pytest.mark.parametrize("cause", BREAKS)
def test_after_any_failed_check_the_engine_serves_and_all_three_places_say_why(
    simulate, later, pool_name, monkeypatch, caplog, cause
):
    BREAKS[cause](monkeypatch)
    sim = simulate(Shape(tp=2), {"size": None})
    assert (sim.run(TOKENS), sim.run(TOKENS), sim.counts["length"]) == (0, 0, 2)
    assert sim.scheduler.reset_prefix_cache(reset_connector=True)
    commands = (invoke(command, "--pool", pool_name).output for command in ("stats", "doctor"))
    for text in (caplog.text, *(" ".join(output.split()) for output in commands)):
        assert f"shmcache {shmcache.__version__}" in text and f"vLLM {vllm.__version__}" in text
        assert cause in text


def test_handshakes_that_never_come_hold_no_request_for_long(
    simulate, later, pool_name, monkeypatch
):
    monkeypatch.setattr("shmcache.integrations.vllm.connector._HANDSHAKE_SECONDS", 0.01)
    for hook in ("get_handshake_metadata", "build_connector_worker_meta"):
        monkeypatch.setattr(ShmCacheConnector, hook, lambda self: None)
    assert simulate(options={"size": None}).run(TOKENS) == 0
    assert "sent no handshake" in warning_in(pool_name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_token": 8}, "unknown key"),
        ({"chunk_tokens": 6}, "multiple of the block size"),
        ({"trace_dir": "/proc/none"}, "a trace cannot be recorded"),
    ],
)
def test_a_users_own_mistake_still_stops_the_engine(simulate, later, options, message):
    with pytest.raises(ValueError, match=message):
        simulate(options=options | {"size": None})


def test_a_version_that_is_too_old_is_refused_in_one_sentence():
    code = """
import sys, types
sys.modules["vllm"] = types.SimpleNamespace(__version__="0.30.0")  # It has nothing to import.
import shmcache.integrations.vllm.connector"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("shmcache needs vLLM 0.33 or later, and this is 0.30.0.\n")


@pytest.mark.parametrize(
    ("owner", "name"), [(_metrics, "ConnectorStats"), (scheduler, "CacheHitSource")]
)
def test_metrics_never_raise_into_the_scheduler(simulate, monkeypatch, owner, name):
    sim = simulate()
    monkeypatch.setattr(owner, name, None)
    loads = sim.watch_loads()
    sim.run(TOKENS), sim.run(TOKENS)
    assert (loads, sim.counts["length"]) == ([4], 2)
    assert sim.scheduler.connector.get_external_cache_hit_sources(None, 1) == {}


def test_nvfp4_kv_is_served(simulate):
    class NVFP4(Full):
        def page_spec(self, shape):
            spec = super().page_spec(shape)
            # vLLM defines this beside FlashInfer's backend, which cannot be imported with no GPU.
            if type(spec).__name__ == "AttentionSpec":
                object.__setattr__(spec, "__class__", type("NVFP4AttentionSpec", (type(spec),), {}))
            return spec

    sim = simulate(Shape((NVFP4(),)), worker=Worker)
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
