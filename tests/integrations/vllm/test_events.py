"""A router that follows the engine's KV events knows what a prompt would hit in the pool."""

import random
from types import SimpleNamespace

import pytest
from simulated_groups import Full, State, Window
from simulation import BLOCK, CHUNK, Shape
from support import eventually
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved

import shmcache
from shmcache.integrations.vllm._scheduler import events


def prompt(seed, chunks=4):
    return random.Random(seed).choices(range(3, 500), k=chunks * CHUNK + 3)


class Router:
    """Keeps the prefixes of each medium, and is strict about the order of events."""

    def __init__(self, simulation):
        self.media, self.stores = {"GPU": {}, "CPU": {}}, {"GPU": [], "CPU": []}
        self._simulation, self._tokens = simulation, {None: ()}
        publisher = SimpleNamespace(publish=lambda batch: list(map(self._apply, batch.events)))
        simulation.scheduler.kv_event_publisher = publisher

    def score(self, tokens):
        """The tokens of this prompt that the pool is believed to hold."""
        held = set(self.media["CPU"].values())
        return max(n for n in range(len(tokens) + 1) if not n or tuple(tokens[:n]) in held)

    def catch_up(self):
        """An idle engine publishes nothing, so this runs a request that fills no block."""
        self._simulation.add([1], 3)
        self._simulation.drain()

    def _apply(self, event):
        if isinstance(event, AllBlocksCleared):
            self.media = {"GPU": {}, "CPU": {}}
        elif isinstance(event, BlockRemoved):
            for block in event.block_hashes if event.medium == "CPU" else ():
                del self.media["CPU"][block]
        elif event.group_idx == 0:
            self._store(event, self.media[event.medium])

    def _store(self, event, held):
        self.stores[event.medium].append(event)
        if event.medium == "CPU":
            assert event.parent_block_hash is None or event.parent_block_hash in held
            assert held.keys().isdisjoint(event.block_hashes), "a block was announced twice"
        prefix, size = self._tokens.get(event.parent_block_hash, ()), event.block_size
        assert len(event.token_ids) == size * len(event.block_hashes)
        for index, block in enumerate(event.block_hashes):
            prefix += tuple(event.token_ids[index * size : (index + 1) * size])
            held[block] = self._tokens[block] = prefix


@pytest.fixture
def routed(simulate):
    def start(shape=None, options=None, change=lambda config: None):
        def enable(config):
            config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
            change(config)

        simulation = simulate(shape, options, change=enable)
        return simulation, Router(simulation)

    return start


def serve(simulation, tokens, **extras):
    simulation.add(tokens, **extras)
    simulation.drain()


def test_saved_chunks_are_announced_as_the_engine_announces_its_own_blocks(routed):
    simulation, router = routed(Shape(tp=2))
    serve(simulation, prompt(0), cache_salt="tenant")
    (own,), (ours,) = router.stores["GPU"], router.stores["CPU"]
    assert (ours.medium, ours.block_size, len(ours.token_ids)) == ("CPU", BLOCK, 4 * CHUNK)
    ours.medium = own.medium
    assert ours == own


def test_nothing_is_announced_before_every_rank_has_saved_it(routed):
    simulation, router = routed(Shape(tp=2))
    simulation.add(prompt(0), 20)
    for _ in range(4):
        simulation.step(release=0)
        simulation.workers[0].release(0, 9)
    assert router.score(prompt(0)) == 0
    simulation.drain()
    assert router.score(prompt(0)) == 4 * CHUNK


def test_what_a_twin_saved_is_announced_once_it_is_found(routed, simulate):
    serve(simulate(), prompt(0))
    simulation, router = routed()
    for tokens in (prompt(0), prompt(0), prompt(0)[: 2 * CHUNK] + prompt(1)):
        serve(simulation, tokens)
        assert router.score(tokens) == len(tokens) - 3


@pytest.mark.parametrize("loss", ["clear", "destroy", "reset"])
def test_everything_is_withdrawn_with_the_namespace_or_the_pool(routed, pool_name, loss):
    simulation, router = routed(options={"clear_on_reset": True})
    serve(simulation, prompt(0))
    assert router.media["CPU"]
    if loss == "clear":
        simulation.cache.clear()
    elif loss == "destroy":
        shmcache.destroy(pool_name)
    else:
        assert simulation.scheduler.reset_prefix_cache(reset_connector=True)
    eventually(lambda: router.catch_up() or not router.media["CPU"], 60)


def test_after_the_engine_resets_its_own_cache_a_hit_is_announced_again(routed):
    simulation, router = routed()
    serve(simulation, prompt(0))
    assert simulation.run(prompt(0)) >= router.score(prompt(0)) == 4 * CHUNK
    assert len(router.stores["CPU"]) == 2


@pytest.mark.parametrize("groups", [(Full(),), (Full(), Window(12)), (Full(), State())], ids=str)
def test_under_eviction_no_prompt_is_promised_more_than_it_hits(routed, simulate, groups):
    shape = Shape(groups=groups, blocks=80)
    simulation, router = routed(shape)
    prompts = [prompt(seed % 5, 2)[:-3] + prompt(seed) for seed in range(30)]
    simulation.cache._pool.set_quotas({"*": 64 * 4096})  # This is room for 64 chunks.
    for tokens in prompts:
        serve(simulation, tokens)
    router.catch_up()
    promised = [router.score(tokens) for tokens in prompts]
    reader = simulate(shape)
    hits = [reader.run(tokens, params={"max_offload_tokens": 0}) for tokens in prompts]
    assert 0 < promised.count(6 * CHUNK) < len(prompts)
    if len(groups) == 1:
        assert promised == hits
    # A router credits the shared head of a prefix, though no checkpoint may lie at its end.
    assert all(
        promise <= hit or promise <= 2 * CHUNK for promise, hit in zip(promised, hits, strict=True)
    )


def test_a_full_table_withdraws_what_was_used_least_recently(routed, monkeypatch):
    monkeypatch.setattr(events, "MAX_CHUNKS", 8)
    simulation, router = routed()
    for seed in (0, 1, 0, 2):
        serve(simulation, prompt(seed))
    assert [router.score(prompt(seed)) for seed in range(3)] == [4 * CHUNK, 0, 4 * CHUNK]


def test_an_engine_that_loads_nothing_announces_nothing(routed):
    def only_save(config):
        config.kv_transfer_config.kv_role = "kv_producer"

    simulation, router = routed(change=only_save)
    serve(simulation, prompt(0))
    assert simulation.stats()["chunks"] == 5
    assert router.stores["GPU"] and not router.stores["CPU"]
