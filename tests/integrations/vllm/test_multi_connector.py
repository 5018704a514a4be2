"""The connector inside vLLM's real MultiConnector, beside a sibling that loads at once."""

from dataclasses import dataclass, field

import pytest
import torch
from simulated_traffic import assert_nothing_is_left, drive
from simulation import CHUNK, Shape, ours
from tiny_models import prompt
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from shmcache.integrations.vllm import _internals, _plugin

TOKENS = prompt(4 * CHUNK + 1, "siblings")
ALL = 4 * CHUNK
REMOTE = {"do_remote_prefill": True}


class Handshake(base.KVConnectorHandshakeMetadata):
    pass


@dataclass
class Plan(base.KVConnectorMetadata):
    loads: dict = field(default_factory=dict)


class Sibling(base.KVConnectorBase_V1, base.SupportsHMA):
    """Like NIXL, it loads a whole prompt if told to, and accepts no handshake but its own."""

    #: Fills a request's blocks on one worker. The tests set it.
    fill = None

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._plan, self._loaded = Plan(), set()

    def get_handshake_metadata(self):
        return Handshake()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        assert all(isinstance(one, Handshake) for one in metadata.values())

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        wanted = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return (request.num_tokens - num_computed_tokens, True) if wanted else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self._plan.loads[request.request_id] = request.num_tokens - num_external_tokens

    def build_connector_meta(self, scheduler_output):
        plan, self._plan = self._plan, Plan()
        return plan

    def start_load_kv(self, forward_context, **kwargs):
        for name, begin in self._get_connector_metadata().loads.items():
            Sibling.fill(self._vllm_config.parallel_config.rank, name, begin)
            self._loaded.add(name)

    def get_finished(self, finished_req_ids):
        loaded, self._loaded = self._loaded, set()
        return None, loaded

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def wait_for_layer_load(self, *args, **kwargs):
        pass

    save_kv_layer = wait_for_save = wait_for_layer_load


@pytest.fixture(params=["first", "last"])
def beside(request, simulate, monkeypatch):
    def start(shape=None, role="kv_both"):
        def change(config):
            own = {"kv_connector": "ShmCacheConnector", "kv_role": "kv_both"}
            own["kv_connector_extra_config"] = config.kv_transfer_config.kv_connector_extra_config
            other = own | {"kv_connector": "Sibling", "kv_connector_module_path": __name__}
            children = [own, other] if request.param == "first" else [other, own]
            config.kv_transfer_config = KVTransferConfig(
                kv_connector="MultiConnector",
                kv_role=role,
                kv_connector_extra_config={"connectors": children},
            )

        sim = simulate(shape, change=change)
        monkeypatch.setattr(Sibling, "fill", sim.supply)
        sim.run(prompt(3, "the handshakes may need a step"), params={"max_offload_tokens": 0})
        return sim

    return start


def test_it_shares_with_an_engine_that_has_no_sibling(beside, simulate):
    sim = beside(Shape(tp=2))
    assert (sim.run(TOKENS), sim.run(TOKENS), simulate(Shape(tp=2)).run(TOKENS)) == (0, ALL, ALL)


def test_a_remote_prefill_is_left_to_the_sibling_and_is_not_saved(beside):
    sim = beside()
    sim.run(TOKENS[: 2 * CHUNK + 1])
    assert sim.run(TOKENS, 20, params=dict(REMOTE)) == 0
    assert sim.stats()["chunks"] == 2


@pytest.mark.parametrize("is_announced", [True, False])
def test_what_a_sibling_serves_is_counted_as_such(beside, is_announced):
    sim = beside()
    ours(sim.scheduler.connector)._has_siblings = is_announced
    sim.run(TOKENS[: 2 * CHUNK + 1])
    sim.run(TOKENS, params=dict(REMOTE))
    counts = sim.cache.stats().tokens
    assert (counts.evicted, counts.skipped, counts.declined) == (0, 0, 0)
    # Unless it is told to leave the request to the sibling, the first in the list gets it.
    assert counts.elsewhere == (0 if counts.served and not is_announced else len(TOKENS))


def test_kv_that_a_sibling_supplies_unannounced_is_not_saved(beside):
    sim = beside()
    ours(sim.scheduler.connector)._has_siblings = False  # It now ignores do_remote_prefill.
    sim.run(TOKENS, 20, params=dict(REMOTE))
    assert sim.stats()["chunks"] == 0


@pytest.mark.parametrize(
    ("sibling", "is_saved"),
    [
        ({"kv_connector": "OffloadingConnector"}, True),
        ({"kv_connector": "SimpleCPUOffloadConnector"}, True),
        (
            {
                "kv_connector": "OffloadingConnector",
                "kv_connector_extra_config": {"secondary_tiers": [{}]},
            },
            False,
        ),
        (
            {
                "kv_connector": "OffloadingConnector",
                "kv_connector_extra_config": {"spec_name": "Files"},
            },
            False,
        ),
        ({"kv_connector": "LMCacheConnectorV1"}, False),
    ],
)
def test_a_siblings_kv_is_saved_only_if_this_engine_computed_it_with_these_weights(
    beside, sibling, is_saved
):
    """The sibling that loads is ours, which stands for the one that the settings name."""
    children = {"connectors": [sibling | {"kv_role": "kv_both"}]}
    named = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )
    sim = beside()
    ours(sim.scheduler.connector)._has_siblings = False  # It now ignores do_remote_prefill.
    sim.side._siblings_keep_own_kv = _plugin.keep_only_own_kv(named)
    sim.run(TOKENS, params=dict(REMOTE))
    assert sim.run(TOKENS) == (ALL if is_saved else 0)

    sim.workers[0].model.load_weights(torch.tensor(1.0))
    sim.run(TOKENS, params=dict(REMOTE))
    assert sim.run(TOKENS) == 0


@pytest.mark.parametrize("holding", [True, False])
def test_a_siblings_load_cannot_overwrite_what_a_save_has_yet_to_read(beside, holding):
    sim = beside(Shape(prefix_caching=False, blocks=20))
    if not holding:
        sim.side._jobs._hold = lambda transfer: None
    sim.add(TOKENS)
    sim.step(release=0)
    sim.add(prompt(len(TOKENS), "overwrites"), params=dict(REMOTE))
    sim.step(release=0)
    sim.drain()
    if holding:
        assert sim.run(TOKENS) == ALL
    else:
        with pytest.raises(AssertionError, match="wrong KV"):
            sim.run(TOKENS)


def test_random_traffic_reads_no_wrong_kv(beside):
    sim = beside(Shape(tp=2, async_scheduling=True))
    drive(sim, 150, params=lambda: dict(REMOTE) if sim.rng.random() < 0.3 else None)
    assert_nothing_is_left(sim)
    assert sim.counts["hit_tokens"]


def test_loading_under_an_outer_role_that_does_not_load_is_refused(beside):
    if _internals.version() >= (0, 34):  # The children's roles now decide the engine's.
        assert beside(role="kv_producer").run(TOKENS) == 0
        return
    with pytest.raises(ValueError, match="MultiConnector whose kv_role"):
        beside(role="kv_producer")


@pytest.mark.parametrize("shape", [Shape(), Shape(tp=2, async_scheduling=True)], ids=["one", "two"])
def test_a_lost_chunk_fails_no_request_whatever_the_siblings_policy(beside, shape):
    sim = beside(shape)
    assert not sim.scheduler.recompute_kv_load_failures
    sim.run(TOKENS)
    sim.after_schedule = lambda plan: any(own.loads for own in plan.metadata) and sim.cache.clear()
    assert sim.run(TOKENS) == 0
    assert (sim.counts["length"], sim.counts["error"], sim.counts["dropped_lost"] > 0) == (
        3,
        0,
        True,
    )
