"""Real routers learn from KV events what the pool of each real `vllm serve` holds."""

import asyncio
import contextlib
import functools
import json
import random
import re
import select
import shlex
import socket
import socketserver
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from daemons import Daemon
from dynamo.llm import SelectionService
from pages import code_blocks
from router import router
from serving import Server, complete
from support import eventually

import shmcache
from shmcache._client.engine import EngineClient
from shmcache.integrations.vllm._groups import ShardGroup
from shmcache.integrations.vllm._keys import Digests

MODEL = "distilbert/distilgpt2"
BLOCK_TOKENS = 128
SERVE, PROXY = code_blocks("engines/routers.md", "sh")


def prompt(seed, tokens=260):
    return random.Random(seed).choices(range(1000, 9000), k=tokens)


def cached_tokens(url, tokens):
    """A plain request: the router gives no credit for one that asks for `return_token_ids`."""
    body = json.dumps({"prompt": tokens, "max_tokens": 2}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body)
    request.add_header("Content-Type", "application/json")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def relay(path):
    """Yields a TCP endpoint on loopback. vLLM itself would listen only on all interfaces.

    It passes bytes, so that the engine sees each router connect.
    """

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as engine, contextlib.suppress(OSError):
                engine.connect(path)
                other = {engine: self.request, self.request: engine}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class Engine:
    """It has room for four blocks."""

    def __init__(self, stack, folder, admin):
        self.admin, source = admin, f"{folder}/{uuid.uuid4().hex[:8]}"
        self.events = stack.enter_context(relay(source))
        command = SERVE.replace("\\\n", "").replace("tcp://*:5557", f"ipc://{source}")
        switch, _, _, _, *flags = shlex.split(command)
        flags += ["--max-model-len=384", f"--block-size={BLOCK_TOKENS}"]
        environment = dict([switch.split("=")], SHMCACHE_POOL=admin._pool.name)
        environment["PYTHONHASHSEED"] = "0"  # Dynamo needs the engines' block hashes to agree.
        self.server = stack.enter_context(
            Server(MODEL, None, kv_bytes=23 << 20, flags=flags, environment=environment)
        )

    def leave_only_in_pool(self, tokens):
        """Serve a prompt, and then enough others to push it out of the engine's own cache."""
        saved = self.count("shmcache_saved_bytes")
        self.server.complete(tokens, 1)
        eventually(lambda: self.count("shmcache_saved_bytes") > saved, 120)
        for _ in range(2):
            self.server.complete(prompt(random.random()), 1)

    def count(self, metric):
        values = re.findall(rf"^vllm:{metric}_total{{.*}} (.*)$", self.server.get("/metrics"), re.M)
        return sum(map(float, values))


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A stranger with a pool of its own, and twins that share a pool with a disk."""
    folder = tmp_path_factory.mktemp("events")
    alone, shared = (f"test-{uuid.uuid4().hex[:12]}" for _ in range(2))
    with contextlib.ExitStack() as stack:
        admins = [stack.enter_context(shmcache.create(alone, size="256MiB"))]
        stack.callback(shmcache.destroy, alone)
        flags = "--rm", "--disk", folder / "disk", "--disk-size", "1GiB"
        stack.enter_context(Daemon(shared, *flags, size="256MiB"))
        admins += [stack.enter_context(shmcache.attach(shared))] * 2
        engines = [Engine(stack, folder, admin) for admin in admins]
        for engine in engines:
            engine.server.wait()
        yield engines


def kv_aware_router(engines):
    flags = ["--policy=kv_aware", f"--kv-event-block-size={BLOCK_TOKENS}"]
    flags += [f"--kv-event-model={MODEL}", "--worker-urls", *(it.server.url for it in engines)]
    return router(*flags, *(f"--kv-event-source={it.server.url}={it.events}" for it in engines))


def test_vllm_router_sends_each_prompt_to_the_engine_whose_pool_holds_it(engines):
    # Taking turns, or keeping to one engine, would miss in this order.
    owners = [engines[index] for index in (1, 1, 0, 0)]
    with kv_aware_router(engines[:2]) as url:
        for seed, engine in enumerate(owners):
            engine.leave_only_in_pool(prompt(seed))
        assert [cached_tokens(url, prompt(seed)) for seed in range(4)] == [259] * 4
    assert [engine.count("shmcache_hit_tokens") for engine in engines[:2]] == [518, 518]


def test_vllm_router_spreads_a_prefix_over_both_twins_and_all_requests_hit(engines):
    # The router comes after the prefix, and only one twin has ever seen it.
    engines[1].leave_only_in_pool(head := prompt("warm", 256))
    with kv_aware_router(engines) as url:
        time.sleep(2)  # The router does not say what it has heard.
        before = [engine.count("request_success") for engine in engines]
        # With more at once, the router would rather have the stranger compute some of them.
        with ThreadPoolExecutor(2) as threads:
            prompts = [head + prompt(seed, 4) for seed in range(24)]
            cached = list(threads.map(functools.partial(cached_tokens, url), prompts))
    served = [
        engine.count("request_success") - it for engine, it in zip(engines, before, strict=True)
    ]
    assert cached == [256] * 24
    assert served[0] == 0 and min(served[1:]) > 0


def test_a_decode_engine_with_another_pool_computes_the_prompt_itself(engines):
    prefill, decode, _ = engines
    urls = {"http://127.0.0.1:8001": prefill.server.url, "http://127.0.0.1:8002": decode.server.url}
    _, *flags = (urls.get(word, word) for word in shlex.split(PROXY))
    loaded = decode.count("shmcache_hit_tokens")
    with router(*flags) as url:
        routed = complete(url, prompt("hand-over"), 4)
    assert decode.count("shmcache_hit_tokens") == loaded
    assert routed.tokens == prefill.server.complete(prompt("hand-over"), 4).tokens


def test_dynamo_credits_both_twins_for_the_pool_and_the_disk_until_they_are_cleared(engines):
    head, question = prompt("dynamo", 256), {"model_name": MODEL}

    async def reaches(service, expected):
        for _ in range(1200):
            answer = await service.overlap_scores(question | {"token_ids": head})
            workers = sorted(answer["workers"], key=lambda worker: worker["worker_id"])
            tiers = ("device_blocks", "host_pinned_blocks", "disk_blocks")
            if (
                scores := [tuple(worker[tier] for tier in tiers) for worker in workers]
            ) == expected:
                break
            await asyncio.sleep(0.025)
        assert scores == expected, answer

    async def scenario(service):
        engines[1].leave_only_in_pool(head)
        engines[1].leave_only_in_pool(other := prompt("dynamo selects", 256))
        for number, engine in enumerate(engines):
            worker = {"worker_id": number, "endpoint": engine.server.url}
            worker |= {"block_size": BLOCK_TOKENS, "max_num_batched_tokens": 1024}
            await service.upsert_worker(question | worker | {"kv_events_endpoint": engine.events})
        # Each tier's count includes those of the tiers before it.
        await reaches(service, [(0, 0, 0), (0, 2, 2), (0, 2, 2)])

        prompts, chosen = [other + prompt(seed, 4) for seed in range(2)], []
        for seed, tokens in enumerate(prompts):
            request = question | {"token_ids": tokens, "selection_id": str(seed)}
            chosen.append((await service.select_and_reserve(request))["worker_id"])
        assert sorted(chosen) == [1, 2]
        for number, tokens in zip(chosen, prompts, strict=True):
            assert cached_tokens(engines[number].server.url, tokens) == 256

        admin = engines[1].admin
        eventually(lambda: not admin.stats().tiers[0].backlog, 60)
        (namespace,) = (it.name for it in admin.stats().namespaces if it.name.startswith("vllm/"))
        request = SimpleNamespace(all_token_ids=head, num_tokens=len(head), cache_salt=None)
        request.mm_features = request.prompt_embeds = None
        with EngineClient.open(admin._pool.name, namespace, "test") as client:
            client.discard(*ShardGroup(0, 0).keys(Digests(request, 256, 0, "").get(0, 1)))
        await reaches(service, [(0, 0, 0), (0, 0, 2), (0, 0, 2)])
        admin._pool.clear()
        await reaches(service, [(0, 0, 0)] * 3)

    service = SelectionService(indexer_threads=1)
    try:
        asyncio.run(scenario(service))
    finally:
        service.shutdown()
