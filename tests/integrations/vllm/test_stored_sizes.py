"""With `store_tp_size`, engines of different tensor-parallel sizes share KV.

A simulated layer fails if it reads KV of another head, or of other weights.
"""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from simulated_groups import ChunkedLocal, Compressed, Full, PromptWindow, Ring, State, Window
from simulated_traffic import assert_nothing_is_left, drive
from simulation import CHUNK, Shape
from test_cache_groups import Layer, projection
from test_changed_weights import update
from tiny_models import prompt
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from shmcache._diagnostics import sharing
from shmcache.integrations.vllm import _internals, _shards
from shmcache.integrations.vllm._identity.fields import _scales
from shmcache.integrations.vllm._scheduler import request as requests

TOKENS = prompt(4 * CHUNK + 1, "sizes")
ALL = 4 * CHUNK
WINDOWED = (Full(), Window(6))


@pytest.fixture
def engine(simulate):
    """Starts an engine whose model has vLLM's own projections, which tell of repeated heads."""
    models = []

    def start(tp, size, *, heads=8, **rest):
        shape = Shape(tp=tp, heads=heads, **rest)
        places = itertools.product(range(shape.pp), range(len(shape.groups)), range(2))
        layers = {".".join(map(str, place)): Layer() for place in places}
        blocks = [
            torch.nn.Sequential(projection(max(1, tp // heads)), it) for it in layers.values()
        ]
        models.append(torch.nn.Sequential(*blocks))
        record_metadata_for_reloading(models[-1])

        def change(config):
            config.compilation_config.static_forward_context = layers

        options = {"store_tp_size": size, "size": "64MiB"}
        return simulate(shape, options, change=change)

    return start


def assert_all_share(engines):
    """Each engine begins a chat, which the others continue in turn from the very last token."""
    for first in range(len(engines)):
        chat = prompt(3 * CHUNK + 1, first)
        for turn, sim in enumerate(engines[first:] + engines[:first]):
            seen, before = len(chat) - 1 if turn else 0, sim.counts["hit_tokens"]
            chat = sim.add(chat + prompt(6, turn), 4)
            sim.drain()
            assert sim.counts["hit_tokens"] - before == seen


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_size_that_divides_it_shares_in_every_layout(engine, layout):
    assert_all_share([engine(tp, 8, groups=WINDOWED, layout=layout) for tp in (1, 2, 8)])


@pytest.mark.parametrize(
    ("heads", "size", "sizes", "shards"),
    [
        (2, 8, (1, 2, 4, 8), 2),
        (1, 4, (1, 4), 1),
        (8, 2, (1, 2), 2),
        (6, 6, (2, 3), 6),
        (6, 4, (1, 2), 2),
    ],
)
def test_each_head_is_stored_once_however_the_ranks_divide_or_repeat_them(
    engine, heads, size, sizes, shards
):
    engines = [engine(tp, size, heads=heads, layout="LBNHC") for tp in sizes]
    assert engines[-1].run(TOKENS) == 0
    assert engines[0].stats()["chunks"] == 5 * shards
    assert engines[-1].counts["saved_bytes"] == 5 * CHUNK * 2 * heads * 16
    assert_all_share(engines)


def test_pipeline_stages_share_only_with_as_many_stages(engine):
    groups = (Full(), ChunkedLocal(16))
    engines = [engine(tp, 4, heads=2, pp=2, groups=groups) for tp in (1, 4)]
    assert_all_share(engines)
    assert (engines[0].run(TOKENS), engine(4, 4, heads=2, groups=groups).run(TOKENS)) == (0, 0)


def test_mla_needs_it_only_in_a_pipeline(simulate):
    sims = [simulate(Shape(mla=True, tp=2), {"store_tp_size": size}) for size in (4, None)]
    assert [sim.run(TOKENS) for sim in sims] == [0, ALL]
    sims = [simulate(Shape(mla=True, heads=1, tp=tp, pp=2), {"store_tp_size": 2}) for tp in (1, 2)]
    assert [sim.run(TOKENS) for sim in sims] == [0, ALL]


def test_random_traffic_on_two_sizes_reads_no_wrong_kv(engine):
    for tp in (4, 1):
        sim = engine(tp, 4, heads=2, groups=WINDOWED, layout="BLNHC", async_scheduling=True)
        drive(sim, 60)
        assert_nothing_is_left(sim)
        assert sim.counts["hit_tokens"]


def test_a_decode_engine_waits_for_every_shard_of_a_smaller_prefill_engine(engine, monkeypatch):
    monkeypatch.setattr(requests, "HAND_OVER_SECONDS", 600)
    prefill, decode, tokens = engine(2, 4), engine(4, 4), [*TOKENS, 5, 6]
    prefill.add(tokens, params={"do_remote_decode": True})
    while not prefill.answers:
        prefill.step(release=0)
    decode.add(tokens, 3, params=prefill.answers["1"])
    prefill.workers[0].release(0, 9)
    decode.steps(5, release=9)
    assert not decode.counts["computed_tokens"]
    prefill.drain()
    decode.drain()
    assert decode.counts["hit_tokens"] == len(tokens) - 1


def test_doctor_suggests_it_and_engines_must_agree_on_it(engine):
    sims = [engine(2, None), engine(4, None)]
    namespaces = sims[0].cache.stats().namespaces
    (pair,) = sharing.differences(namespaces)
    assert '"store_tp_size": 4' in sharing.advice(pair, namespaces)
    assert [sim.run(TOKENS) for sim in (*sims, engine(2, 4), engine(2, 8))] == [0] * 4


def test_doctor_does_not_suggest_it_for_a_hybrid(simulate):
    sims = [simulate(Shape((Full(), State()), tp=tp)) for tp in (1, 2)]
    (pair,) = sharing.differences(namespaces := sims[0].cache.stats().namespaces)
    assert "refuses the recurrent state" in sharing.advice(pair, namespaces)


def test_heads_that_are_repeated_in_an_unknown_way_are_a_miss(simulate):
    sims = [simulate(Shape(tp=tp, heads=2), {"store_tp_size": 8}) for tp in (2, 4, 8)]
    assert [sim.run(TOKENS) for sim in sims * 2] == [0, 0, 0, ALL, ALL, ALL]


def test_after_an_update_only_engines_of_one_size_share(simulate):
    """Equal slices in different numbers of ranks are different weights."""
    one, two, twin = (simulate(Shape(tp=tp, heads=2), {"store_tp_size": 2}) for tp in (1, 2, 2))
    assert (one.run(TOKENS), two.run(TOKENS)) == (0, ALL)
    for sim in (one, two, twin):
        update(sim, 1)
    hits = [sim.run(TOKENS, variant=weights) for sim, weights in ((one, 1), (two, 2), (twin, 2))]
    assert hits == [0, 0, ALL]
    # A decode engine does not wait for a prefill engine in another namespace.
    assert one.cache.namespace != two.cache.namespace

    update(two, 0)
    update(twin, 0)
    twin.workers[1].model.load_weights(torch.tensor(3.0))
    assert (two.run(TOKENS), twin.run(TOKENS, variant=3)) == (ALL, 0)


@pytest.mark.parametrize("shape", [Shape(heads=2), Shape(mla=True)], ids=["heads", "MLA"])
def test_random_weights_are_shared_only_at_one_size(simulate, shape):
    sizes = (1, 2, 2)
    sims = [
        simulate(replace(shape, tp=n), {"store_tp_size": 2}, load_format="dummy") for n in sizes
    ]
    assert [sim.run(TOKENS, variant=sim.shape.tp) for sim in sims] == [0, 0, ALL]


class Slotted(Full):
    """Keys and values are in two slots, as on ROCm, which look just like two heads."""

    def page_spec(self, shape):
        return super().page_spec(shape, num_head_slots=2)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (Shape((Full(), State())), "store_tp_size with the recurrent state of a hybrid model"),
        (Shape((Compressed(), Ring())), "store_tp_size with compressed KV"),
        (Shape((PromptWindow(8),)), "store_tp_size with KV of the kind RSWA"),
        (Shape((Slotted(),), heads=2), "store_tp_size with an attention backend or a KV dtype"),
        (Shape(tp=2, dcp=2), "store_tp_size with decode context parallelism"),
        (Shape(tp=4), "multiple of the tensor-parallel size, 4. Set it to 12"),
    ],
)
def test_the_rest_is_refused_by_name(simulate, shape, cause):
    with pytest.raises(ValueError, match=cause):
        simulate(shape, {"store_tp_size": 6})


@pytest.mark.parametrize("value", [0, -2, 1.5, True, "many", 10**6])
def test_a_bad_value_is_named(simulate, value):
    with pytest.raises(ValueError, match="'store_tp_size' in kv_connector_extra_config: give"):
        simulate(options={"store_tp_size": value})


def test_layers_with_different_heads_and_a_scale_for_each_make_the_same_shards(monkeypatch):
    def shards_of(tp):
        found = {}
        for rank in range(tp):
            own = {
                name: torch.arange(max(1, total // tp)) + rank * total // tp
                for name, total in (("many", 8), ("few", 2))
            }
            modules = {name: SimpleNamespace(_k_scale=heads / 2) for name, heads in own.items()}
            repeats = {id(modules["few"]): max(1, tp // 2)}
            monkeypatch.setattr(_internals, "layers_of", lambda config, it=modules: it)
            monkeypatch.setattr(_internals, "repeated_heads", lambda config, it=repeats: it)
            specs = {name: SimpleNamespace(num_kv_heads=len(heads)) for name, heads in own.items()}
            group = SimpleNamespace(stored=True, layers=specs, specs=list(specs.values()))
            parallel = SimpleNamespace(rank=rank, world_size=tp, tensor_parallel_size=tp)
            parallel.pipeline_parallel_size = parallel.decode_context_parallel_size = 1
            kv = {name: heads.view(1, -1, 1, 1) for name, heads in own.items()}
            for one in _shards.stored_ranks(
                SimpleNamespace(parallel_config=parallel), [group], kv, 4
            ):
                heads = [tensor.flatten().tolist() for tensor in one.kv_caches.values()]
                scales = [_scales(modules[name], one.heads[name])["_k_scale"] for name in own]
                assert [(2 * scale).tolist() for scale in scales] == heads
                found[one.shards[0]] = heads
        return found

    expected = {0: [[0, 1], [0]], 1: [[2, 3], [0]], 2: [[4, 5], [1]], 3: [[6, 7], [1]]}
    assert shards_of(1) == shards_of(2) == shards_of(4) == expected
