"""`SHMCACHE_VLLM=1` turns the connector on, and turning it on opens nothing else."""

import dataclasses
from unittest import mock

import pytest
from engines import engine_arguments, transfer_config
from model_families import write_llava
from simulated_groups import Full, State
from simulation import Shape, make_config, warning_in
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms.cpu import CpuPlatform

from shmcache.integrations.vllm import _plugin
from shmcache.integrations.vllm.connector import ShmCacheConnector

OURS = {"kv_connector": "ShmCacheConnector", "kv_role": "kv_both"}
THEIRS = {"kv_connector": "ExampleConnector", "kv_role": "kv_producer"}


@pytest.fixture(autouse=True)
def any_platform():
    with mock.patch.object(CpuPlatform, "check_and_update_config"):
        yield


@pytest.fixture
def on(monkeypatch):
    monkeypatch.setenv("SHMCACHE_VLLM", "1")


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    import engine_patches

    engine_patches.inspect_models_in_this_process()
    return write_llava(tmp_path_factory.mktemp("llava"))


def config_of(model, transfer=None, **settings):
    settings["kv_transfer_config"] = transfer and KVTransferConfig(**transfer)
    return EngineArgs(**engine_arguments(model, **settings)).create_engine_config()


def connectors(config):
    transfer = config.kv_transfer_config
    return [child["kv_connector"] for child in _plugin._children(transfer)]


def multi(*children):
    extra = {"connectors": list(children)}
    return OURS | {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}


@pytest.mark.parametrize(("text", "is_on"), [("1", 1), (" True", 1), ("0", 0), ("", 0), ("off", 0)])
def test_the_variable_alone_decides(llama, monkeypatch, text, is_on):
    monkeypatch.setenv("SHMCACHE_VLLM", text)
    assert connectors(config_of(llama)) == ["ShmCacheConnector"] * is_on


def test_a_value_that_is_neither_on_nor_off_is_an_error(llama, monkeypatch):
    monkeypatch.setenv("SHMCACHE_VLLM", "chat")
    with pytest.raises(ValueError, match="SHMCACHE_VLLM must be 1 or 0, not 'chat'"):
        config_of(llama)


@pytest.mark.parametrize("theirs", [THEIRS, multi(THEIRS)], ids=["alone", "in a MultiConnector"])
def test_another_connector_keeps_its_place_and_its_settings(llama, on, theirs):
    config = config_of(llama, theirs | {"kv_load_failure_policy": "fail", "engine_id": "named"})
    transfer = config.kv_transfer_config
    assert connectors(config) == ["ExampleConnector", "ShmCacheConnector"]
    assert transfer.kv_connector_extra_config["connectors"][0]["kv_role"] == "kv_producer"
    assert (transfer.kv_load_failure_policy, transfer.engine_id) == ("fail", "named")


@pytest.mark.parametrize("wrap", [dict, multi])
def test_settings_that_name_the_connector_already_are_left_alone(llama, on, wrap):
    config = config_of(llama, wrap(transfer_config("chat")))
    (child,) = _plugin._children(config.kv_transfer_config)
    assert child["kv_connector_extra_config"]["pool"] == "chat"


def test_vllms_own_offloading_is_not_replaced_and_the_log_says_so(llama, on, caplog):
    assert connectors(config_of(llama, kv_offloading_size=1)) == ["OffloadingConnector"]
    assert "shmcache is off, because --kv-offloading-size" in caplog.text


def test_an_engine_that_cannot_be_served_still_starts_under_the_variable(
    simulate, cache, pool_name, on
):
    sim = simulate(Shape((Full(), State()), prefix_caching=False), {"size": None})
    assert sim.scheduler.connector.build_connector_meta(None).loads == []
    assert "Mamba state without --enable-prefix-caching" in warning_in(pool_name)


def accepts_embeddings(config):
    """In the engine, and after vLLM has copied its settings, as it does for parts of a model."""
    medias = [one.model_config.multimodal_config for one in (config, dataclasses.replace(config))]
    (flags,) = {(media.enable_mm_embeds, media.allow_missing_mm_embeddings) for media in medias}
    return flags


@pytest.mark.parametrize("transfer", [None, OURS, multi(OURS), THEIRS], ids=str)
@pytest.mark.parametrize("chosen", [False, True])
def test_raw_embeddings_are_accepted_only_if_the_user_chose_that(llava, on, transfer, chosen):
    config = config_of(llava, transfer, enable_mm_embeds=chosen)
    assert "ShmCacheConnector" in connectors(config)
    assert accepts_embeddings(config) == (chosen, False)


def test_another_connector_that_loads_still_gets_the_embeddings_that_it_needs(llava, on):
    assert accepts_embeddings(config_of(llava, THEIRS | {"kv_role": "kv_consumer"})) == (True, True)


def test_without_the_plugin_an_engine_that_would_be_opened_does_not_start(llava, monkeypatch):
    config = make_config(llava, "unused", Shape())
    config.model_config.multimodal_config.allow_missing_mm_embeddings = True
    monkeypatch.setattr(_plugin, "_installed", False)
    with pytest.raises(ValueError, match="Add shmcache to VLLM_PLUGINS"):
        ShmCacheConnector(config, KVConnectorRole.SCHEDULER, Shape().kv_config())
