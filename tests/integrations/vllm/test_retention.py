"""`retain_seconds`, and vLLM's own hints that retain, release and invalidate a prefix."""

import itertools
import random
from types import SimpleNamespace

import pytest
from simulated_groups import SINCE_0_36, Full, State, Window
from simulation import CHUNK, Shape
from tiny_models import prompt
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from shmcache._pool.tenants import Tenancy
from shmcache.integrations.vllm._scheduler import retention
from shmcache.integrations.vllm._scheduler.hints import Hints

SYSTEM = prompt(2 * CHUNK, "system")
TOKENS, OTHER = (SYSTEM + prompt(2 * CHUNK + 1, name) for name in ("one", "other"))
ALL, PAGE = 4 * CHUNK, 4096
GROUPS = pytest.mark.parametrize(
    "groups", [(Full(),), (Full(), Window(12)), (Full(), State())], ids=["full", "window", "state"]
)
_numbers = itertools.count()


def hint(kind, **payload):
    action = KvHintAction(str(next(_numbers)), f"cpu.{kind}", "1.0", payload)
    return KvHintsEnvelope("0.1", str(next(_numbers)), [action])


def flood(sim, count=80):
    for number in range(count):
        sim.run(prompt(4 * CHUNK + 1, f"flood {number}"), cache_salt="a")


def retained(sim):
    return sim.stats()["retained_bytes"] // PAGE


@GROUPS
@pytest.mark.parametrize("how", ["retain_seconds", "hint"])
def test_a_retained_prompt_enters_a_full_quota_and_outlasts_a_flood(simulate, groups, how):
    sim = simulate(Shape(groups))
    sim.cache._pool.set_tenancy(Tenancy(32 * PAGE))
    flood(sim, 20)
    asked = {"params": {"retain_seconds": 600}}
    if how == "hint":
        asked = {"kv_hints": hint("retain"), "session_id": "session"}
    chat = sim.add(TOKENS, 3, cache_salt="a", **asked)
    sim.drain()
    sim.run(OTHER, cache_salt="a")
    flood(sim)
    assert sim.run(OTHER, cache_salt="a") < ALL
    assert sim.run([*chat, 1], cache_salt="a", params={"max_offload_tokens": 0}) >= len(chat) - 1
    assert sim.run(TOKENS, cache_salt="a") == ALL


@GROUPS
def test_the_last_turn_saves_nothing_and_frees_what_no_other_conversation_shares(simulate, groups):
    sim = simulate(Shape(groups))
    sim.run(OTHER)
    chat = sim.add(TOKENS, 3, params={"retain_seconds": 600})
    sim.drain()
    before = sim.stats()
    last = chat + prompt(2 * CHUNK, "last")
    assert sim.run(last, 9, params={"retain_seconds": 0}) == len(chat) - 1
    after = sim.stats()
    assert (after["stores"], after["chunks"] < before["chunks"]) == (before["stores"], True)
    assert sim.run(last, params={"max_offload_tokens": 0}) <= len(SYSTEM)
    assert sim.run(OTHER) == ALL


def test_a_prefill_engine_saves_the_last_turn_for_its_decode_engine(simulate):
    sim = simulate()
    sim.run(TOKENS, params={"retain_seconds": 0, "do_remote_decode": True})
    assert sim.run(TOKENS) == ALL


@pytest.mark.parametrize("value", [-1, True, "60", float("nan"), float("inf"), [60]])
def test_a_bad_time_is_logged_and_ignored(simulate, caplog, value):
    sim = simulate()
    sim.run(TOKENS, params={"retain_seconds": value})
    assert (retained(sim), sim.run(TOKENS), "ignoring retain_seconds" in caplog.text) == (0, ALL, 1)


@pytest.mark.parametrize("action", ["release", "invalidate"])
def test_a_lease_ends_only_for_its_tenant_and_spares_what_another_lease_holds(simulate, action):
    def end(lease, salt):
        sim.run([1, 2], cache_salt=salt, kv_hints=hint(action, lease_id=lease))

    def hits():
        params = {"max_offload_tokens": 0}
        return [sim.run(tokens, cache_salt="a", params=params) for tokens in (TOKENS, OTHER)]

    sim = simulate()
    sim.run(TOKENS, cache_salt="a", kv_hints=hint("retain", lease_id="long", ttl_s=3000))
    sim.run(OTHER, cache_salt="a", kv_hints=hint("retain", lease_id="short"))
    for salt in ("b", None):
        end("long", salt)
    assert (retained(sim), hits()) == (8, [ALL, ALL])
    end("long", "a")
    assert (retained(sim), hits()) == (5, [ALL if action == "release" else len(SYSTEM), ALL])
    end("short", "a")
    assert (retained(sim), hits()) == (0, [ALL, ALL] if action == "release" else [0, 0])


def test_a_lease_grows_with_its_session_and_a_release_overtakes_a_running_request(simulate):
    sim = simulate()
    for tokens in (TOKENS, OTHER):
        sim.run(tokens, session_id="session", kv_hints=hint("retain"))
    assert retained(sim) == 8
    sim.add(prompt(3 * CHUNK, "running"), 9, session_id="session", kv_hints=hint("retain"))
    sim.add([1, 2], session_id="session", kv_hints=hint("release"))
    sim.drain()
    assert retained(sim) == 0


def test_a_request_that_invalidates_itself_leaves_only_what_was_there(simulate):
    sim = simulate()
    sim.run(OTHER)
    assert sim.run(TOKENS, kv_hints=hint("invalidate", scope="request")) == len(SYSTEM)
    assert (sim.run(TOKENS), sim.run(OTHER)) == (len(SYSTEM), ALL)


@pytest.mark.parametrize(
    "envelope", [hint("retain"), hint("keep"), "text", KvHintsEnvelope("0.1", "", [None])]
)
def test_a_bad_hint_is_logged_and_ignored(simulate, caplog, envelope):
    sim = simulate()
    sim.run(TOKENS, kv_hints=envelope)
    assert (retained(sim), sim.run(TOKENS), "of the kv_hints" in caplog.text) == (0, ALL, True)


@pytest.mark.skipif(not SINCE_0_36, reason="needs vLLM 0.36")
def test_hints_are_parsed_as_vllm_parses_them(caplog):
    from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

    caplog.set_level("ERROR", "vllm")
    rng, applied = random.Random(0), 0
    values = {
        "lease_id": ["a", "a", "b", None, "", "x" * 256, "x" * 257, 7],
        "ttl_s": [None, 0, -1, 0.5, 60, 3601, 10**400, True, "9", float("inf"), float("nan")],
        "scope": ["request", "request", "lease", None],
    }
    kinds = [*["cpu.retain", "cpu.release", "cpu.invalidate"] * 3, "cpu.other", "gpu.retain", ""]

    def action():
        payload = {name: rng.choice(some) for name, some in values.items() if rng.random() < 0.5}
        version = rng.choice(["1", "1.0", "1.7.2", "1", "2.0", "10", ""])
        return KvHintAction(rng.choice("abcdefgh"), rng.choice(kinds), version, payload)

    for _ in range(20_000):
        actions = [action() for _ in range(rng.randrange(6))]
        envelope = KvHintsEnvelope(rng.choice(["0.1"] * 9 + ["0.2"]), "message", actions)
        session = rng.choice([None, "", "a", "session"])
        ours = Hints.of(SimpleNamespace(kv_hints=envelope, session_id=session, request_id="1"))
        theirs = parse_cpu_actions(envelope, session)
        lists = theirs.retains, theirs.releases, theirs.invalidations
        assert ours == Hints("message", *lists, theirs.invalidate_request), envelope
        applied += any(lists)
    assert applied > 5000


def test_an_invalidation_spares_the_head_of_a_prompt_that_is_retained_with_no_lease(simulate):
    sim = simulate()
    sim.run(OTHER, params={"retain_seconds": 60})
    sim.run(TOKENS, kv_hints=hint("retain", lease_id="lease"))
    sim.run([1, 2], kv_hints=hint("invalidate", lease_id="lease"))
    assert (sim.run(OTHER), sim.run(TOKENS)) == (ALL, len(SYSTEM))


def test_a_tenant_with_many_leases_cannot_keep_another_from_ending_its_own(simulate, monkeypatch):
    monkeypatch.setattr(retention, "MAX_LEASES", 10)
    sim = simulate()
    for number in range(12):
        sim.run(TOKENS, cache_salt="many", kv_hints=hint("retain", lease_id=str(number)))
    sim.run(TOKENS, cache_salt="late", kv_hints=hint("retain", lease_id="lease"))
    sim.run([1, 2], cache_salt="late", kv_hints=hint("invalidate", lease_id="lease"))
    assert [sim.run(TOKENS, cache_salt=salt) for salt in ("late", "many")] == [0, ALL]
