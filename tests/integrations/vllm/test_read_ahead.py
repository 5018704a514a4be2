"""Reads from the lower tiers: independent of the steps, within the pool's room, and bounded."""

import contextlib
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
from daemons import Daemon
from simulated_groups import Full, State, Window
from simulation import CHUNK, Shape
from support import eventually
from tiny_models import prompt
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from shmcache._client.engine import EngineClient
from shmcache.integrations.vllm._groups import ShardGroup
from shmcache.integrations.vllm._scheduler import read_ahead

TOKENS = prompt(4 * CHUNK + 1, "tiers")
ALL = 4 * CHUNK


@pytest.fixture
def cold(simulate, pool_name, tmp_path, monkeypatch):
    """Gives an engine and its daemon, with some prompts on the disk and none in the pool."""
    monkeypatch.setattr(read_ahead, "GRACE_SECONDS", 60)  # A loaded machine is slow.
    monkeypatch.setattr(read_ahead, "CAP_SECONDS", 60)
    flags = ["--rm", "--disk", tmp_path, "--disk-size", "128MiB", "--warm", "off"]

    def start(shape, prompts, writer_size="16MiB", **options):
        with Daemon(pool_name, *flags, size=writer_size):
            writer = simulate(shape, {"size": None})
            for tokens in prompts:
                writer.run(tokens)
                eventually(lambda: not writer.cache.stats().tiers[0].backlog, 60)
            writer.close()
        daemon = stack.enter_context(Daemon(pool_name, *flags, size="16MiB"))
        return simulate(shape, {"size": None} | options), daemon

    with contextlib.ExitStack() as stack:
        yield start


def test_every_group_comes_back_from_disk_with_no_further_step(cold):
    shape = Shape((Full(), Window(12), State()), tp=2, blocks=70)
    sim, _ = cold(shape, [TOKENS])
    sim.add(TOKENS + prompt(20, "in no tier"))
    sim.step()
    (state,) = sim.side.requests
    eventually(lambda: state.read.done, 60)
    assert sim.stats()["chunks"] == 2 * (4 + 2 + 1)  # Of the window and the state, only the last.
    sim.step(release=0)
    sources = sim.scheduler.connector.get_external_cache_hit_sources(state.request, ALL)
    assert sources == {CacheHitSource.DISK: ALL}
    sim.drain()
    assert sim.counts["hit_tokens"] == ALL
    assert not any(client["pins"] for client in sim.stats()["clients"])


def test_a_read_whose_thread_cannot_start_is_a_miss(cold, monkeypatch):
    sim, _ = cold(Shape(), [TOKENS])
    with monkeypatch.context() as patch:
        patch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError("no threads")))
        assert sim.run(TOKENS, params={"max_offload_tokens": 0}) == 0
    assert (sim.is_idle(), sim.run(TOKENS)) == (True, ALL)


def test_three_times_as_many_prompts_as_the_pool_holds_all_hit(cold):
    prompts = [prompt(len(TOKENS), seed) for seed in range(24)]
    sim, _ = cold(Shape(width=3584, blocks=64), prompts)  # A prompt takes 1.75 MiB.
    for tokens in prompts:
        sim.add(tokens, 3)
    sim.drain()
    assert sim.counts["hit_tokens"] == 24 * ALL, (sim.counts, sim.stats()["tokens"])


@pytest.mark.parametrize("groups", [(Full(),), (Full(), Window(12))], ids=["dense", "window"])
def test_a_prefix_that_is_larger_than_the_pool_is_read_into_half_of_it(cold, groups):
    tokens = prompt(40 * CHUNK + 1, "large")
    shape = Shape(groups, width=3584, blocks=200, max_tokens=400)  # A chunk takes 448 KiB.
    sim, _ = cold(shape, [tokens], writer_size="64MiB")
    for _ in range(2):
        assert 12 <= sim.run(tokens, params={"max_offload_tokens": 0}) // CHUNK <= 18
        assert sim.stats()["chunks"] * (448 << 10) <= 8 << 20


def test_a_request_chooses_the_tiers_that_it_loads_from(cold):
    sim, _ = cold(Shape(), [TOKENS])
    unsaved = {"max_offload_tokens": 0}
    for tiers in ([], [{"medium": "cpu"}], [{"medium": "STORAGE", "locality": "REMOTE"}]):
        assert sim.run(TOKENS, params=unsaved | {"kv_load_tiers": tiers}) == 0
    assert sim.run(TOKENS, params={"kv_load_tiers": [{"locality": "local"}]}) == ALL


def test_a_stopped_daemon_delays_a_request_by_its_timeout_and_lets_others_pass(cold):
    sim, daemon = cold(Shape(), [TOKENS], prefetch_timeout=60)
    daemon.process.send_signal(signal.SIGSTOP)
    sim.add(TOKENS)
    sim.add(prompt(3, "short"))
    sim.add(prompt(len(TOKENS), "aborted"))
    sim.steps(5, release=9)
    assert sim.counts["length"] == 1
    sim.scheduler.finish_requests("3", RequestStatus.FINISHED_ABORTED)
    sim.side.requests.get("1").read.deadline = 0
    sim.drain()
    assert (sim.counts["length"], sim.counts["hit_tokens"]) == (2, 0)
    assert sim.stats()["tokens"]["too_late"] == ALL
    assert sim.is_idle()


def seconds_waited(monkeypatch, *, chunks, chunks_per_second, timeout=None, stall_after=1e9):
    """How long an engine that computes ten chunks a second waits for a tier, on a false clock."""
    clock = SimpleNamespace(now=0.0)

    class Prefetch:
        done = timed_out = False
        sources = property(lambda _: {})

        def __init__(self, keys, timeout, tiers):
            self.extend(timeout)

        @property
        def arrived(self):
            count = min(chunks, int(min(clock.now, stall_after) * chunks_per_second))
            self.timed_out = count < chunks and clock.now >= self.deadline
            self.done = count == chunks or self.timed_out
            return count

        def extend(self, seconds):
            self.deadline = clock.now + seconds

        def close(self):
            pass

        poll = close

    monkeypatch.setattr(read_ahead, "time", SimpleNamespace(monotonic=lambda: clock.now))
    client = SimpleNamespace(start_prefetch=Prefetch)
    monkeypatch.setattr(EngineClient, "served_tiers", lambda client: ["disk"])
    monkeypatch.setattr(EngineClient, "read_ahead_bytes", lambda client: 1 << 30)
    prefix = mock.Mock(attempt=lambda work, miss: work(client), find_chain=lambda end: 0)
    prefix.chains, prefix.windows = lambda end: {ShardGroup(0, 0): [b"x"] * end}, lambda end: {}
    prefix.layout.bytes_per_chunk.return_value = 1
    reads = read_ahead.ReadAhead(timeout, 256, SimpleNamespace(token_seconds=1 / 2560))
    reads._thread_runs = True
    read = reads.start(prefix, 0, chunks, ["disk"])
    while reads.is_running(read):
        reads._advance_all()
        clock.now += 0.01
    return pytest.approx(clock.now, abs=0.1), read.too_late


@pytest.mark.parametrize(
    ("tier", "outcome"),
    [
        ({"chunks": 100, "chunks_per_second": 20}, (5, False)),
        ({"chunks": 100, "chunks_per_second": 2}, (0.6, True)),
        ({"chunks": 100, "chunks_per_second": 0}, (0.5, True)),
        ({"chunks": 100, "chunks_per_second": 40, "stall_after": 2}, (2.6, True)),
        ({"chunks": 999, "chunks_per_second": 20}, (10, True)),
        ({"chunks": 100, "chunks_per_second": 20, "timeout": 1}, (1, True)),
        ({"chunks": 100, "chunks_per_second": 0, "timeout": 20}, (20, True)),
    ],
    ids=["fast", "slow", "silent", "stalls", "capped", "short timeout", "long timeout"],
)
def test_a_request_waits_while_the_tier_is_faster_than_the_engine(monkeypatch, tier, outcome):
    assert seconds_waited(monkeypatch, **tier) == outcome


def test_a_tier_is_asked_once_for_a_prompt_that_it_lacks(cold, monkeypatch):
    sim, _ = cold(Shape(), [])
    asked = mock.Mock(wraps=EngineClient.start_prefetch)
    monkeypatch.setattr(
        EngineClient, "start_prefetch", lambda *given, **more: asked(*given, **more)
    )
    assert sim.run(TOKENS) == 0
    assert (asked.call_count, sim.stats()["lookup_misses"]) == (1, 4)
