"""A router that follows any engine's KV events knows what a prompt would hit on that machine."""

import contextlib
import itertools
import random
import shutil
import struct
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from daemons import Daemon
from simulated_groups import Full, State, Window
from simulation import BLOCK, CHUNK, Shape
from strict_router import Router
from support import eventually
from test_adapter_identity import LoraWorker
from tiny_models import write_adapter
from vllm.config import KVEventsConfig, KVTransferConfig, LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request

import shmcache
from shmcache._daemon.transcripts import TranscriptKeeper
from shmcache._pool import catalog, transcripts
from shmcache._pool.tenants import Tenancy
from shmcache.integrations._common import hashing
from shmcache.integrations._common.weights import Weights
from shmcache.integrations.vllm._internals.events import EventMaker
from shmcache.integrations.vllm._scheduler import announcer, events

ALL = 4 * CHUNK


def prompt(seed, chunks=4):
    return random.Random(seed).choices(range(3, 500), k=chunks * CHUNK + 3)


def serve(simulation, tokens, **extras):
    simulation.add(tokens, **extras)
    simulation.drain()


def has_tokens(pool_name, tokens):
    """Whether any byte of the pool's file still spells the first chunk of this prompt."""
    spelling = struct.pack(f"<{CHUNK}i", *tokens[:CHUNK])
    return spelling in Path(f"/dev/shm/shmcache.{pool_name}").read_bytes()


def take_turns(simulation):
    """Wait until the engine's thread for events has dealt with all that has happened so far."""
    side, turns = simulation.side.events, threading.Semaphore(0)
    turn = side.turn
    side.turn = lambda: (turn(), turns.release())[0]
    assert all(turns.acquire(timeout=60) for _ in range(3))
    del side.turn


@pytest.fixture
def routed(simulate, monkeypatch):
    """Starts an engine with vLLM's own ZeroMQ publisher, and gives it with a subscriber."""
    monkeypatch.setattr(events, "POLL_SECONDS", 0.01)
    names = itertools.count()

    def start(shape=None, options=None, change=lambda config: None, **overrides):
        endpoint = f"ipc://{folder}/{next(names)}"

        def enable(config):
            config.kv_events_config = KVEventsConfig(True, publisher="zmq", endpoint=endpoint)
            change(config)

        simulation = simulate(shape, options, change=enable, **overrides)
        simulation.subscribe = lambda: stack.enter_context(contextlib.closing(Router(endpoint)))
        stack.callback(simulation.scheduler.kv_event_publisher.shutdown)
        return simulation, simulation.subscribe()

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield start


def images(*places):
    specs = (
        MultiModalFeatureSpec(None, "image", f"image-{offset}", PlaceholderRange(offset, length))
        for offset, length in places
    )
    return {"mm_features": list(specs)}


@pytest.mark.parametrize(
    "case", ["plain", "salt", "images", "other hashes", "drafter", "small unit"]
)
def test_an_idle_twin_announces_a_chunk_as_it_later_announces_its_own_blocks(
    routed, simulate, monkeypatch, case
):
    shape, extras, ahead = Shape(tp=2), {}, int(case == "drafter")
    if case in ("images", "drafter"):
        extras = images((1, 2), (6, 5), (12, 1), (14, 1), (2 * CHUNK, 9))
    options = {"chunk_tokens": ALL} if case == "salt" else None
    if case == "salt":
        extras = {"cache_salt": "salt"}
    if case == "small unit":
        shape = Shape(groups=(Full(), State()), match_unit=BLOCK // 2)

    def change(config):
        if case == "other hashes":
            config.cache_config.prefix_caching_hash_algo = "sha256_cbor"
        if "num_hash_lookahead_tokens" in vars(config):  # Later versions make it a field.
            config.num_hash_lookahead_tokens = ahead

    if ahead:
        for name in ("num_prefill_lookahead_tokens", "num_hash_lookahead_tokens"):
            monkeypatch.setattr(f"vllm.config.VllmConfig.{name}", 1, raising=False)
        monkeypatch.setattr(
            "simulation.get_request_block_hasher",
            lambda *given: get_request_block_hasher(*given, 1),
        )
    (twin, router), writer = routed(shape, options, change), simulate(shape, options)
    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # The simulation has no encoder.
    serve(writer, prompt(0), **extras)
    router.reaches([prompt(0)], [0 if case == "salt" else ALL])
    if case == "other hashes":  # The engine chooses its seed only after the connector has started.
        monkeypatch.setenv("PYTHONHASHSEED", "7")
        init_none_hash(sha256_cbor)
        twin.hasher = get_request_block_hasher(BLOCK, sha256_cbor)
        take_turns(twin)
    assert not twin.counts["steps"] + twin.counts["empty_steps"]
    serve(twin, prompt(0), params={"max_load_tokens": 0}, **extras)
    eventually(lambda: router.score(prompt(0), "GPU") >= ALL, 30)
    router.reaches([prompt(0)], [ALL])
    own = [block for block in router.stores["GPU"] if block["block_size"] == BLOCK]
    assert router.stores["CPU"][-ALL // BLOCK :] == own[: ALL // BLOCK]


def test_an_engine_announces_what_one_of_another_size_has_saved(routed, simulate):
    options = {"store_tp_size": 4}
    twin, router = routed(Shape(heads=4), options)
    serve(simulate(Shape(tp=2, heads=4), options), prompt(0))
    router.reaches([prompt(0)], [ALL])
    assert twin.run(prompt(0)) >= ALL


def test_nothing_is_announced_before_every_rank_has_saved_it(routed):
    simulation, router = routed(Shape(tp=2))
    simulation.add(prompt(0), 20)
    for _ in range(4):
        simulation.step(release=0)
        simulation.workers[0].release(0, 9)
    take_turns(simulation)
    assert router.score(prompt(0)) == 0
    simulation.drain()
    router.reaches([prompt(0)], [ALL])


def test_a_restarted_engine_and_a_late_router_learn_all_with_no_request(routed):
    first, router = routed()
    prompts = [prompt(0), prompt(0)[: 2 * CHUNK] + prompt(1), prompt(2)]
    for tokens in prompts:
        serve(first, tokens)
    first.close()
    restarted, router = routed()
    router.reaches(prompts, scores := [ALL, 6 * CHUNK, ALL])
    restarted.subscribe().reaches(prompts, scores)
    router.reaches(prompts, scores)


def test_after_an_idle_engine_resets_its_own_cache_the_pool_is_announced_again(routed):
    simulation, router = routed()
    serve(simulation, prompt(0))
    router.reaches([prompt(0)], [ALL])
    assert simulation.scheduler.reset_prefix_cache()
    eventually(lambda: router.listen() or router.clears, 30)
    router.reaches([prompt(0)], [ALL])
    serve(simulation, [1, 2])  # The next step must not publish that reset again.
    take_turns(simulation)
    assert (router.score(prompt(0)), router.score(prompt(0), "GPU"), router.clears) == (ALL, 0, 1)


@pytest.mark.parametrize("loss", ["clear", "destroy", "reset", "eviction"])
def test_an_idle_twin_withdraws_what_is_lost_and_its_tokens_are_erased(
    routed, simulate, pool_name, loss
):
    (twin, router), writer = routed(), simulate(options={"clear_on_reset": True})
    serve(writer, prompt(0))
    router.reaches([prompt(0)], [ALL])
    assert has_tokens(pool_name, prompt(0))
    if loss == "clear":
        writer.cache.clear()
    elif loss == "destroy":
        shmcache.destroy(pool_name)
    elif loss == "reset":
        assert writer.scheduler.reset_prefix_cache(reset_connector=True)
    else:
        with shmcache.attach(pool_name, namespace="flood") as flood:
            for key in range(20_000):
                flood.put(str(key), bytes(4096))
    router.reaches([prompt(0)], [0])
    if loss != "destroy":
        eventually(lambda: not has_tokens(pool_name, prompt(0)), 30)
    eventually(lambda: twin.cache and writer.cache and not writer.cache.replaced(), 60)
    eventually(lambda: not twin.cache.replaced() and writer.cache.transcripts().are_wanted(), 60)
    serve(writer, prompt(1))
    router.reaches([prompt(1)], [ALL])


@pytest.mark.parametrize(
    "groups", [(Full(),), (Full(), Window(12)), (Full(), State()), (State(),)], ids=str
)
def test_under_eviction_a_twin_promises_what_a_prompt_would_hit(routed, simulate, groups):
    shape = Shape(groups=groups, blocks=80)
    (twin, router), writer = routed(shape), simulate(shape)
    prompts = [prompt(seed % 5, 2)[:-3] + prompt(seed) for seed in range(30)]
    twin.cache._pool.set_quotas({"*": 128 * 4096})  # Chunks and transcripts each take a page.
    for tokens in prompts:
        serve(writer, tokens)
        take_turns(twin)
        router.listen()
    params = {"max_offload_tokens": 0}
    hits = [writer.run(tokens, params=params) // CHUNK * CHUNK for tokens in prompts]
    assert 0 < hits.count(6 * CHUNK) < len(prompts)
    # A router credits the shared head of a prefix, though no hit may be able to end there.
    heads = [2 * CHUNK * any(hits[seed % 5 :: 5]) for seed in range(30)]
    router.reaches(prompts, hits if groups == (Full(),) else list(map(max, hits, heads)))
    twin.cache._pool.check()


def test_a_block_that_several_chunks_begin_with_is_announced_once_and_goes_last(routed, simulate):
    options, shared = {"chunk_tokens": 4 * BLOCK}, [5 * BLOCK, 7 * BLOCK, 6 * BLOCK + 1, 5 * BLOCK]
    (twin, router), writer = routed(options=options), simulate(options=options)
    prompts = [prompt(9, 6)[:n] + prompt(seed, 6)[n:] for seed, n in enumerate(shared)]
    for tokens in prompts:
        serve(writer, tokens)
    router.reaches(prompts, [6 * CHUNK] * 4)
    blocks = {block["block_hashes"]: block for block in router.stores["CPU"]}

    for gone, scores in (1, [12, 6, 12, 12]), (2, [12, 5, 5, 12]), (0, [5, 5, 5, 12]):
        writer.run(prompts[gone], params={"retain_seconds": 0})
        router.reaches(prompts, [score * BLOCK for score in scores])
    serve(twin, prompts[1], params={"max_load_tokens": 0})
    eventually(lambda: router.score(prompts[1], "GPU") >= 6 * CHUNK, 30)
    assert all(block == blocks[block["block_hashes"]] for block in router.stores["GPU"])


def test_tokens_are_kept_only_while_some_engine_publishes(routed, simulate, pool_name, monkeypatch):
    with Daemon(pool_name, "--rm", size="16MiB"):
        writer = simulate(options={"size": None})
        serve(writer, prompt(0))
        _, other = routed(options={"size": None, "chunk_tokens": 2 * CHUNK})  # Another namespace.
        serve(writer, prompt(1))
        twin, router = routed(options={"size": None})
        serve(writer, prompt(2), params={"max_offload_tokens": 2 * CHUNK})
        router.reaches([prompt(2)], [2 * CHUNK])
        assert not any(has_tokens(pool_name, prompt(seed)) for seed in (0, 1))
        # A chunk that was saved with no transcript gets one at its next hit.
        serve(writer, prompt(0))
        router.reaches([prompt(0), prompt(1)], [ALL, 0])
        assert not other.score(prompt(0))
        assert "transcripts" not in {client.name for client in writer.cache.stats().clients}
        monkeypatch.setattr(transcripts, "GRACE_SECONDS", 1)
        take_turns(twin)
        twin.close()
        eventually(lambda: not any(has_tokens(pool_name, prompt(seed)) for seed in (0, 2)), 30)
        assert writer.run(prompt(0)) >= ALL


def test_a_salt_stays_out_of_the_pool_and_a_twin_that_learns_it_announces_all(
    routed, simulate, pool_name, monkeypatch
):
    monkeypatch.setattr(announcer, "MAX_STEMS", 1)
    (twin, router), writer = routed(), simulate()
    for seed, salt in enumerate(["secret-salt", "secret-salt", "other-salt", None]):
        serve(writer, prompt(seed), cache_salt=salt)
    prompts = [prompt(seed) for seed in range(4)]
    router.reaches(prompts, [0, 0, 0, ALL])
    assert b"-salt" not in Path(f"/dev/shm/shmcache.{pool_name}").read_bytes()
    serve(twin, prompt(0), cache_salt="secret-salt")
    router.reaches(prompts, [ALL, ALL, 0, ALL])
    assert router.stores["GPU"] and all(it in router.stores["CPU"] for it in router.stores["GPU"])
    serve(twin, [1, 2], cache_salt="other-salt")
    router.reaches(prompts, [0, 0, ALL, ALL])


def test_an_adapter_is_announced_under_the_name_and_the_weights_that_the_engine_has(
    routed, simulate, tmp_path
):
    def enable_lora(config):
        config.lora_config = LoRAConfig(max_loras=4)

    twin, router = routed(change=enable_lora, worker=LoraWorker)
    writer = simulate(change=enable_lora, worker=LoraWorker)
    theirs, ours = (write_adapter(tmp_path / name, seed=1) for name in ("theirs", "ours"))
    for seed in (0, 1):
        serve(writer, prompt(seed), lora_request=LoRARequest("a", 1, str(theirs)), variant=1)
    serve(writer, prompt(2))
    prompts = [prompt(seed) for seed in range(3)]
    router.reaches(prompts, [0, 0, ALL])
    serve(twin, prompt(0), lora_request=LoRARequest("b", 7, str(ours)), variant=1)
    router.reaches(prompts, [ALL, ALL, ALL])
    assert router.stores["GPU"] and all(it in router.stores["CPU"] for it in router.stores["GPU"])
    write_adapter(Path(ours), seed=2)
    serve(twin, [1, 2], lora_request=LoRARequest("b", 7, str(ours), load_inplace=True), variant=2)
    router.reaches(prompts, [0, 0, ALL])


@contextlib.contextmanager
def slow_to_hash(model, folder, monkeypatch):
    """Gives a copy of the model whose hash does not end inside the block."""
    go_on, hash_file = threading.Event(), hashing._hash_file
    monkeypatch.setattr(hashing, "_hash_file", lambda *it: go_on.wait() and hash_file(*it))
    monkeypatch.setattr(Weights, "start_up_wait", lambda _: 0)
    copy = shutil.copytree(model, folder / "copy")
    time.sleep(0.02)  # Files count only if they are older than the engine.
    try:
        yield str(copy)
    finally:
        go_on.set()


def test_a_slow_hash_holds_up_no_pause_or_offline_call_and_a_shutdown_not_for_ever(
    routed, llama, tmp_path, monkeypatch
):
    """All of these wait for as long as the scheduler has work."""
    with slow_to_hash(llama, tmp_path, monkeypatch) as model:
        engine, _ = routed(model=model)
        assert engine.scheduler.has_requests()
        assert not engine.side.has_pending_push_work()  # An offline `LLM` asks this.
        for state in (PauseState.PAUSED_NEW, PauseState.PAUSED_ALL, PauseState.UNPAUSED):
            engine.scheduler.set_pause_state(state)
            assert engine.scheduler.has_requests() == (state is PauseState.UNPAUSED)
        monkeypatch.setattr(events, "_HASH_SECONDS", 0)
        assert not routed(model=model)[0].scheduler.has_requests()


@pytest.mark.parametrize("delay", ["hashing", "MultiConnector"])
def test_an_engine_that_learns_its_namespace_late_needs_no_request_for_that(
    routed, llama, tmp_path, monkeypatch, delay
):
    def nest(config):
        own = {"kv_connector": "ShmCacheConnector", "kv_role": "kv_both"}
        own["kv_connector_extra_config"] = config.kv_transfer_config.kv_connector_extra_config
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="MultiConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"connectors": [own]},
        )

    serve(routed()[0], prompt(0))
    if delay == "hashing":
        with slow_to_hash(llama, tmp_path, monkeypatch) as model:
            twin, router = routed(model=model)
    else:
        twin, router = routed(change=nest)
    twin.drain()  # Like vLLM's own loop, it steps only while the connector asks for that.
    router.reaches([prompt(0)], [ALL])


def test_an_engine_announces_only_the_kv_of_the_weights_that_it_has_now(routed, simulate):
    (twin, router), writer = routed(), simulate()
    serve(writer, prompt(0))
    router.reaches([prompt(0)], [ALL])
    twin.workers[0].model.layer.weight.data.fill_(1)
    serve(twin, prompt(1), variant=1)
    for weights in (2, 1):
        writer.workers[0].model.layer.weight.data.fill_(weights)
        writer.side.identity._next_checksum_at = 0
        serve(writer, prompt(4 - weights), variant=weights)
    router.reaches([prompt(seed) for seed in range(4)], [0, ALL, 0, ALL])


@pytest.mark.parametrize("groups", [(Full(),), (Full(), State())], ids=str)
def test_the_disk_is_announced_as_storage_for_as_long_as_it_has_a_prefix(
    routed, simulate, pool_name, tmp_path, groups
):
    shape, options = Shape(groups=groups, tp=2), {"size": None, "prefetch_timeout": 60}
    with Daemon(pool_name, "--disk", tmp_path, "--disk-size", "128MiB", size="16MiB"):
        (twin, router), writer = routed(shape, options), simulate(shape, options)
        _, never_waits = routed(shape, options | {"prefetch_timeout": 0})
        for seed in range(2):
            serve(writer, prompt(seed))
        prompts = [prompt(0), prompt(1)]
        router.reaches(prompts, [ALL, ALL], "STORAGE")
        listed = catalog.Catalog(writer.cache.transcripts())
        listed.refresh(patience=60)
        keys = {}
        for number, chunk in listed.chunks.items():
            first = listed.transcripts.get(number).tokens[:CHUNK].tolist()
            keys[tuple(first)] = [chunk.digest + end for kind in chunk.parts for end in kind]
        for key in itertools.chain(*keys.values()):
            writer.cache.discard(key)
        router.reaches(prompts, [0, 0])
        twin.subscribe().reaches(prompts, [ALL, ALL], "STORAGE")
        writer.cache.delete(keys[tuple(prompt(1)[:CHUNK])][1])  # One rank's part is enough.
        router.reaches(prompts, [ALL, 0], "STORAGE")
        eventually(lambda: not has_tokens(pool_name, prompt(1)), 30)
        assert twin.run(prompt(0)) >= ALL
        never_waits.reaches(prompts, [ALL, 0])
        assert not never_waits.stores["STORAGE"]
        spelling = struct.pack(f"<{CHUNK}i", *prompt(0)[:CHUNK])
        assert not any(spelling in file.read_bytes() for file in tmp_path.glob("records-*/*"))
    router.reaches(prompts, [0, 0], "STORAGE")  # With no daemon, nothing can be read from it.


def test_what_is_purged_or_too_old_is_withdrawn_from_the_disk_too(routed, pool_name, tmp_path):
    flags = "--rm", "--disk", tmp_path, "--disk-size", "128MiB"
    prompts = {"leaves": prompt(0), "stays": prompt(1)}
    with Daemon(pool_name, *flags, size="16MiB"):
        engine, router = routed(options={"size": None, "prefetch_timeout": 60})
        for _ in range(2):  # A tenant may come back after a purge.
            for salt, tokens in prompts.items():
                engine.run(tokens, cache_salt=salt)
            router.reaches(prompts.values(), [ALL, ALL], "STORAGE")
            engine.cache.clear_tenant("leaves")
            for medium in ("CPU", "STORAGE"):
                router.reaches(prompts.values(), [0, ALL], medium)
            eventually(lambda: not has_tokens(pool_name, prompt(0)), 30)
        engine.cache._pool.set_tenancy(Tenancy(max_age=1))
        for medium in ("CPU", "STORAGE"):
            router.reaches(prompts.values(), [0, 0], medium)
        eventually(lambda: not has_tokens(pool_name, prompt(1)), 30)


def test_beyond_the_bound_the_oldest_prefixes_lose_their_transcripts(routed, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_CHUNKS", 8)
    simulation, router = routed()
    prompts = [prompt(seed) for seed in range(3)]
    for tokens in prompts:
        serve(simulation, tokens)
        router.reaches([tokens], [ALL])
    router.reaches(prompts, [0, ALL, ALL])
    serve(simulation, prompts[0])
    router.reaches(prompts, [ALL, 0, ALL])


def test_the_namespaces_of_a_pool_share_the_bound(routed, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_CHUNKS", 12)
    (large, router), (small, other) = routed(), routed(options={"chunk_tokens": 2 * CHUNK})
    prompts = [prompt(seed) for seed in range(3)]
    for tokens in prompts:
        serve(large, tokens)
        router.reaches([tokens], [ALL])
    for tokens in prompts[:2]:
        serve(small, tokens)
    other.reaches(prompts, [ALL, ALL, 0])
    keeper = TranscriptKeeper(large.cache._pool, SimpleNamespace(inventory=lambda name: None))
    for _ in range(2):
        keeper.step()
    assert sum(len(kept.chunks) for kept, _ in keeper._kept.values()) == 12
    eventually(lambda: sum(map(router.score, prompts)) == 2 * ALL, 30)
    other.reaches(prompts, [ALL, ALL, 0])


@pytest.mark.parametrize("size", ["64MiB", "16MiB"])
def test_announcements_go_on_across_a_resize(routed, simulate, pool_name, size):
    shape, options = Shape(width=4096), {"size": None}  # A chunk takes 512 KiB.
    prompts = [prompt(seed) for seed in range(9)]
    with Daemon(pool_name, size="32MiB"):
        (twin, router), writer = routed(shape, options), simulate(shape, options)
        for tokens in prompts[:-1]:
            writer.run(tokens[: ALL + 1], params={"max_offload_tokens": ALL})
        router.reaches(prompts, [ALL] * 8 + [0])
        old = twin.cache, writer.cache
    with Daemon(pool_name, "--rm", size=size):
        eventually(lambda: {twin.cache, writer.cache}.isdisjoint({None, *old}), 60)
        params = {"max_offload_tokens": 0}
        hits = [writer.run(tokens, params=params) for tokens in prompts]
        assert hits[-2] == ALL and (hits[0] == ALL) == (size == "64MiB")
        take_turns(twin)
        router.reaches(prompts, hits)
        writer.cache.clear()  # A full pool may decline a save.
        serve(writer, prompts[-1])
        router.reaches(prompts, [0] * 8 + [ALL])


def test_after_a_reboot_a_prefix_on_the_disk_is_announced_from_its_first_hit(
    routed, simulate, pool_name, tmp_path
):
    options = {"size": None, "prefetch_timeout": 60}
    flags = "--rm", "--disk", tmp_path, "--disk-size", "128MiB"
    with Daemon(pool_name, *flags, size="16MiB"):
        earlier, router = routed(options=options)
        serve(earlier, prompt(0))
        router.reaches([prompt(0)], [ALL], "STORAGE")
        earlier.close()
    with Daemon(pool_name, *flags, size="16MiB"):
        _, router = routed(options=options)
        assert simulate(options=options).run(prompt(0)) >= ALL
        for medium in ("CPU", "STORAGE"):
            router.reaches([prompt(0)], [ALL], medium)


def test_a_fault_in_announcing_fails_no_request_and_is_made_good(routed, monkeypatch):
    simulation, router = routed()
    threads = []

    def fail(*arguments):
        threads.append(threading.current_thread())
        raise KeyError

    with monkeypatch.context() as patch:
        patch.setattr(EventMaker, "stored", fail)
        assert simulation.run(prompt(0)) == 0
        eventually(lambda: threads, 30)
        assert simulation.run(prompt(0)) >= ALL
    router.reaches([prompt(0)], [ALL])
    assert threading.current_thread() not in threads


def test_an_engine_that_loads_nothing_announces_nothing_but_its_twins_do(routed):
    def only_save(config):
        config.kv_transfer_config.kv_role = "kv_producer"

    (producer, own), (_, router) = routed(change=only_save), routed()
    serve(producer, prompt(0))
    router.reaches([prompt(0)], [ALL])
    own.reaches([prompt(0)], [ALL], "GPU")
    assert not own.stores["CPU"]
