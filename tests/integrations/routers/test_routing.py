"""Real routers learn from KV events what the pool of each real `vllm serve` holds."""

import asyncio
import contextlib
import json
import random
import re
import shlex
import threading
import urllib.request
import uuid

import pytest
import zmq
from dynamo.llm import SelectionService
from pages import code_blocks
from router import router
from serving import Server, complete
from support import eventually

import shmcache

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
def relay(source):
    """Yields a TCP endpoint on loopback. vLLM itself would listen only on all interfaces."""

    def forward():
        with inbound, outbound, contextlib.suppress(zmq.ContextTerminated):
            zmq.proxy(inbound, outbound)

    context = zmq.Context()
    context.linger = 0
    inbound, outbound = context.socket(zmq.SUB), context.socket(zmq.PUB)
    inbound.subscribe(b"")
    inbound.connect(source)
    port = outbound.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=forward, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()


class Node:
    """An engine with room for four blocks, and a pool of its own."""

    def __init__(self, stack, folder):
        self.pool = f"test-{uuid.uuid4().hex[:12]}"
        self.admin = stack.enter_context(shmcache.create(self.pool, size="256MiB"))
        stack.callback(shmcache.destroy, self.pool)
        source = f"ipc://{folder}/{self.pool}"
        self.events = stack.enter_context(relay(source))
        command = SERVE.replace("\\\n", "").replace("tcp://*:5557", source)
        switch, _, _, _, *flags = shlex.split(command)
        flags += ["--max-model-len=384", f"--block-size={BLOCK_TOKENS}"]
        environment = dict([switch.split("=")], SHMCACHE_POOL=self.pool)
        self.server = stack.enter_context(
            Server(MODEL, None, kv_bytes=23 << 20, flags=flags, environment=environment)
        )

    def leave_only_in_pool(self, tokens):
        """Serve a prompt, and then enough others to push it out of the engine's own cache."""
        chunks = self.admin.stats().chunks
        self.server.complete(tokens, 1)
        eventually(lambda: self.admin.stats().chunks >= chunks + len(tokens) // 256, 120)
        for _ in range(2):
            self.server.complete(prompt(random.random()), 1)

    def loaded_tokens(self):
        metrics = self.server.get("/metrics")
        return float(re.search(r"^vllm:shmcache_hit_tokens_total{.*} (.*)$", metrics, re.M)[1])


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        nodes = [Node(stack, tmp_path_factory.mktemp("events")) for _ in range(2)]
        for node in nodes:
            node.server.wait()
        yield nodes


def test_vllm_router_sends_each_prompt_to_the_engine_whose_pool_holds_it(nodes):
    flags = ["--policy=kv_aware", f"--kv-event-block-size={BLOCK_TOKENS}"]
    flags += [f"--kv-event-model={MODEL}", "--worker-urls", *(node.server.url for node in nodes)]
    flags += [f"--kv-event-source={node.server.url}={node.events}" for node in nodes]
    # Taking turns, or keeping to one engine, would miss in this order.
    owners = [nodes[index] for index in (1, 1, 0, 0)]
    with router(*flags) as url:
        for seed, node in enumerate(owners):
            node.leave_only_in_pool(prompt(seed))
        assert [cached_tokens(url, prompt(seed)) for seed in range(4)] == [259] * 4
    assert [node.loaded_tokens() for node in nodes] == [518, 518]


def test_a_decode_engine_with_another_pool_computes_the_prompt_itself(nodes):
    prefill, decode = nodes
    urls = {"http://127.0.0.1:8001": prefill.server.url, "http://127.0.0.1:8002": decode.server.url}
    _, *flags = (urls.get(word, word) for word in shlex.split(PROXY))
    loaded = decode.loaded_tokens()
    with router(*flags) as url:
        routed = complete(url, prompt("hand-over"), 4)
    assert decode.loaded_tokens() == loaded
    assert routed.tokens == prefill.server.complete(prompt("hand-over"), 4).tokens


def test_dynamo_scores_what_the_pool_holds_until_it_is_cleared(nodes):
    async def scores(service):
        answer = await service.overlap_scores({"model_name": MODEL, "token_ids": prompt("dynamo")})
        workers = sorted(answer["workers"], key=lambda worker: worker["worker_id"])
        return [(worker["device_blocks"], worker["host_pinned_blocks"]) for worker in workers]

    async def reaches(service, expected):
        for _ in range(100):
            nodes[1].server.complete("An idle engine publishes nothing.", 1)
            if await scores(service) == expected:
                break
            await asyncio.sleep(0.1)
        assert await scores(service) == expected

    async def scenario(service):
        for number, node in enumerate(nodes):
            worker = {"worker_id": number, "model_name": MODEL, "endpoint": node.server.url}
            worker |= {"block_size": BLOCK_TOKENS, "max_num_batched_tokens": 1024}
            await service.upsert_worker(worker | {"kv_events_endpoint": node.events})
        nodes[1].server.complete(prompt("time to subscribe"), 1)
        nodes[1].leave_only_in_pool(prompt("dynamo"))
        await reaches(service, [(0, 0), (0, 2)])
        nodes[1].admin._pool.clear()
        await reaches(service, [(0, 0), (0, 0)])

    service = SelectionService(indexer_threads=1)
    try:
        asyncio.run(scenario(service))
    finally:
        service.shutdown()
