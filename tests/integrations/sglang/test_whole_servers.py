"""Whole SGLang servers that share a pool, through the linker and through HiCache."""

import contextlib
import functools
import itertools
import os
from types import SimpleNamespace

import pytest
import server_faults
from compatibility import released
from disk_pool import pool_on_disk
from support import eventually
from whole_servers import (
    PAGE,
    Server,
    engine_answers_around_an_update,
    import_from,
    manual_flags,
    prompt,
    write_adapter,
    write_model,
)

import shmcache

HIT = 256  # Of a prompt's 300 tokens.
RECIPES = ["linker", "hicache"]
_seeds = itertools.count()


def new_prompt(length=300):
    return prompt(next(_seeds), length)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(kind="dense", seed=0):
        return write_model(tmp_path_factory.mktemp(kind), kind, seed)

    return model


@contextlib.contextmanager
def launcher(pool, folder):
    def launch(model, recipe, *flags, **options):
        server = Server(model, recipe, pool, folder / f"{next(_seeds)}.log", *flags, **options)
        return servers.enter_context(contextlib.closing(server))

    with contextlib.ExitStack() as servers:
        yield launch


@pytest.fixture
def launch(pool_name, tmp_path):
    with launcher(pool_name, tmp_path) as launch:
        yield launch


@pytest.fixture(scope="module")
def oracle(model, tmp_path_factory):
    """Answers a prompt with no cache at all, from the dense model with the weights of a seed."""
    with launcher("absent", tmp_path_factory.mktemp("oracle")) as launch:
        server = functools.cache(
            lambda seed: launch(model(seed=seed), None, "--disable-radix-cache")
        )
        yield lambda tokens, seed=0: server(seed).ask(tokens)


@pytest.fixture(scope="module", params=RECIPES)
def pair(request, model, tmp_path_factory):
    """Two servers of the dense model. `order` leaves a fault for the second to carry out."""
    folder, name = tmp_path_factory.mktemp("pair"), f"test-{os.getpid()}-{request.param}"
    shmcache.create(name, size="32MiB", min_chunk="16KiB").close()
    obey = functools.partial(server_faults.obey, folder / "order")
    try:
        with launcher(name, folder) as launch:
            yield SimpleNamespace(
                recipe=request.param,
                pool=name,
                first=launch(model(), request.param),
                second=launch(model(), request.param, before_start=obey),
                order=lambda step, text: (folder / f"order.{step}").write_text(str(text)),
                is_carried_out=lambda: not list(folder.glob("order.*")),
            )
    finally:
        shmcache.destroy(name)


def stats(pool):
    with shmcache.attach(pool) as cache:
        return cache.stats()


def store(server, tokens, **request):
    answer = server.ask(tokens, **request)
    server.forget()
    return answer


def check(server, tokens, expected, hit, **request):
    answer = store(server, tokens, **request)
    assert answer.is_like(expected), (answer, expected)
    assert answer.cached == hit, server.log[-3000:]


def wait_until_both_share(pair):
    def share():
        store(pair.first, tokens := new_prompt())
        return store(pair.second, tokens).cached

    eventually(share, 60)


@pytest.mark.parametrize(("length", "hit"), [(300, HIT), (70, PAGE), (128, PAGE), (1000, 960)])
def test_two_servers_share_with_equal_output(pair, oracle, length, hit):
    expected = oracle(tokens := new_prompt(length))
    check(pair.first, tokens, expected, 0)
    check(pair.second, tokens, expected, hit)


def test_a_hit_continues_the_servers_own_and_is_counted(pair, oracle):
    store(pair.first, tokens := new_prompt())
    before = stats(pair.pool).tokens
    pair.second.ask(tokens[:130])
    check(pair.second, tokens + tokens[:PAGE], oracle(tokens + tokens[:PAGE]), HIT)
    after = stats(pair.pool).tokens
    counts = {n: getattr(after, n) - getattr(before, n) for n in ("served", "new", "too_short")}
    assert counts == {"served": HIT, "new": 2 + PAGE, "too_short": 44}
    assert stats(pair.pool).estimated_seconds_saved > 0


def test_salts_keep_requests_apart(pair):
    store(pair.first, tokens := new_prompt(), cache_salt="a")
    hits = [store(pair.second, tokens, cache_salt=salt).cached for salt in (None, "b", "a")]
    assert hits == [0, 0, HIT]
    before = stats(pair.pool)
    with shmcache.attach(pair.pool) as cache:
        cache.clear_tenant("a")
    held = {tenant.hash: tenant.chunks for tenant in before.tenants}
    assert held[shmcache.tenant_hash("a")] == held[shmcache.tenant_hash("b")] >= HIT // PAGE
    assert {it.hash: it.hits for it in before.tenants}[shmcache.tenant_hash("a")] == HIT // PAGE
    assert [store(pair.first, tokens, cache_salt=salt).cached for salt in "ab"] == [0, HIT]


def test_a_burst_of_24_at_a_server_with_room_for_6_all_hits(pair):
    prompts = [new_prompt() for _ in range(24)]
    expected = [pair.first.ask(tokens) for tokens in prompts]
    pair.first.forget()
    answers = pair.second.ask_at_once(prompts)
    pair.second.forget()
    assert [answer.cached for answer in answers] == [HIT] * 24
    assert all(answer.is_like(right) for answer, right in zip(answers, expected, strict=True))


def test_kv_that_is_not_finite_stays_in_its_server(pair, oracle):
    pair.order("nan", PAGE + 5)
    with contextlib.suppress(AssertionError):  # The server cannot write a NaN in JSON.
        pair.second.ask(tokens := new_prompt())
    pair.second.forget()
    answer = store(pair.first, tokens)
    assert answer.is_like(oracle(tokens)) and answer.cached <= PAGE
    assert "a NaN or an infinity" in pair.second.log


@pytest.mark.parametrize("route", ["tensor", "disk"])
def test_only_servers_with_the_same_weights_share(pair, oracle, model, route):
    def update(server, seed):
        if route == "tensor":
            server.update(model(seed=seed), weight_version="1")
        else:
            server.post("update_weights_from_disk", model_path=model(seed=seed))

    tokens, other = new_prompt(), new_prompt()
    store(pair.first, tokens)
    update(pair.second, 1)
    check(pair.second, tokens, oracle(tokens, 1), 0)
    check(pair.second, other, oracle(other, 1), 0)
    check(pair.first, other, oracle(other), 0)
    update(pair.first, 2)  # Another job, which also calls its version "1".
    assert store(pair.first, tokens).cached == 0
    update(pair.first, 1)
    check(pair.first, tokens, oracle(tokens, 1), HIT)
    for server in (pair.first, pair.second):
        update(server, 0)
        check(server, tokens, oracle(tokens), HIT)


def test_after_an_update_without_a_flush_nothing_is_shared_until_one(pair, oracle, model):
    tokens = new_prompt()
    pair.first.ask(tokens[:130])
    pair.first.update(model(seed=1), flush_cache=False)
    store(pair.first, tokens)  # SGLang continues from the old weights' KV.
    pair.second.update(model(seed=1))
    check(pair.second, tokens, oracle(tokens, 1), 0)
    check(pair.first, tokens, oracle(tokens, 1), HIT)
    for server in (pair.first, pair.second):
        server.update(model())


def test_a_direct_write_to_the_weights_is_noticed(pair, oracle):
    tokens, other = new_prompt(), new_prompt()
    store(pair.first, tokens)
    pair.second.ask(new_prompt(10))
    pair.order("write", 2)
    assert [store(pair.second, one).cached for one in (tokens, other)] == [0, 0]
    check(pair.first, other, oracle(other), 0)
    pair.order("write", 0.5)
    check(pair.second, tokens, oracle(tokens), HIT)


@pytest.mark.parametrize("fault", ["evict", "clear", "replace"])
def test_a_fault_of_the_pool_never_fails_a_request(pair, oracle, fault, monkeypatch):
    monkeypatch.setenv("SHMCACHE_POOL", pair.pool)
    steps = ["lookup", "load", "start_layer_wise_loading", "finish_layer_wise_loading", "save"]
    for step in steps if pair.recipe == "linker" else ["between"]:
        expected = store(pair.first, tokens := new_prompt())
        if step == "between":
            server_faults.harm_the_pool(fault)
        else:
            pair.order(step, fault)
        answer = store(pair.second, tokens + tokens[:PAGE] if step == "save" else tokens)
        assert pair.is_carried_out()
        if step != "save":
            assert answer.is_like(expected), step
        if step not in ("lookup", "between"):
            assert answer.cached == HIT, step
        wait_until_both_share(pair)


@pytest.mark.parametrize(
    ("kind", "recipe", "ranks"),
    [("mla", "linker", 2), ("mla", "hicache", 1), ("sliding", "hicache", 1)],
)
def test_other_models_share_with_equal_output(launch, model, pool, tmp_path, kind, recipe, ranks):
    obey = functools.partial(server_faults.obey, tmp_path / "order")
    first = launch(model(kind), recipe, "--tp-size", ranks)
    second = launch(model(kind), recipe, before_start=obey)
    expected = store(first, tokens := new_prompt())
    check(second, tokens, expected, HIT)
    if kind == "mla":
        assert pool.stats().chunks == HIT // PAGE
        # MLA computes with copies of a projection's weights, which are in no parameter.
        (tmp_path / "order.write_derived").write_text("2")
        store(second, new_prompt(10))
        assert store(second, tokens).cached == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_share_before_and_after_an_update(launch, model, oracle, pool, recipe):
    servers, tokens = [launch(model(), recipe, "--tp-size", 2) for _ in range(2)], new_prompt()
    for seed in range(2):
        for server, hit in zip(servers, (0, HIT), strict=True):
            if seed:
                server.update(model(seed=seed), ranks=2)
            check(server, tokens, oracle(tokens, seed), hit)
    assert pool.stats().tokens.served == 2 * HIT


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_has_kv_of_its_own(launch, model, oracle, pool, tmp_path, recipe):
    adapter = write_adapter(tmp_path / "adapter", 0)
    flags = ("--lora-paths", f"a={adapter}", "--lora-backend", "torch_native")
    first, second = (launch(model(), recipe, *flags) for _ in range(2))
    adapted = store(first, tokens := new_prompt(), lora_path="a")
    assert not adapted.is_like(oracle(tokens))
    check(second, tokens, oracle(tokens), 0)
    check(second, tokens, adapted, HIT, lora_path="a")


def test_an_engine_that_is_given_new_weights_leaves_the_old_kv(model, oracle, pool, pool_name):
    run = (model(), "linker", pool_name, model(seed=1), tokens := new_prompt())
    before, after = engine_answers_around_an_update(*run)
    assert before.is_like(oracle(tokens)) and after.is_like(oracle(tokens, 1))
    assert after.cached == 0 and pool.stats().chunks >= HIT // PAGE


def test_the_linker_brings_a_prefix_from_disk_for_a_later_request(
    launch, model, pool_name, tmp_path
):
    tokens = new_prompt(600)
    with pool_on_disk(pool_name, tmp_path / "disk"):
        server = launch(model(), "linker")
        expected = store(server, tokens)
        server.close()
    with pool_on_disk(pool_name, tmp_path / "disk") as pool:
        server = launch(model(), "linker")
        assert server.ask(tokens).is_like(expected)
        eventually(lambda: pool.stats().as_dict()["tiers"][0]["hits"], 60)
        server.forget()
        check(server, tokens, expected, 576)


def test_the_linker_has_a_prompt_evicted_from_its_end(launch, model, pool, pool_name):
    server, tokens = launch(model(), "linker"), new_prompt(600)
    for length in (130, 300, 600):  # Each request saves only what follows the one before.
        server.ask(tokens[:length])
    server.forget()
    (space,) = (space for space in pool.stats().namespaces if space.chunks)
    with shmcache.attach(pool_name, namespace="crowd") as crowd:
        for number in itertools.count():
            crowd.put(str(number), bytes(128 << 10))
            (left,) = (one.chunks for one in pool.stats().namespaces if one.name == space.name)
            if left < space.chunks:
                break
    assert store(server, tokens).cached == left * PAGE > 0
    assert pool.stats().tokens.evicted == (space.chunks - left) * PAGE


def test_what_a_server_stored_with_the_release_still_hits(launch, model, oracle, pool):
    old = launch(model(), "hicache", before_start=functools.partial(import_from, released.folder()))
    new = launch(model(), "hicache")
    store(old, tokens := new_prompt())
    assert pool.stats().tokens.missed_by_engines == 0  # The release counted none.
    check(new, tokens, oracle(tokens), HIT)


def test_a_backend_that_is_attached_after_an_update_has_no_old_kv(launch, model, oracle, pool):
    flags = manual_flags("hicache")
    backend = {"hicache_storage_backend": "dynamic"}
    backend["hicache_storage_backend_extra_config_json"] = flags[-1]
    twin = launch(model(), "hicache")
    late = launch(model(), None, *flags[:5], before_start=server_faults.load_the_plugin)
    store(twin, tokens := new_prompt())
    late.update(model(seed=1))
    late.post("hicache/storage-backend", method="PUT", **backend)
    late.forget()
    for hit in (0, HIT):
        check(late, tokens, oracle(tokens, 1), hit)


def test_decode_offload_follows_tenants_and_weights(launch, model, pool, tmp_path):
    flags = manual_flags("hicache")
    server = launch(
        *(model(), None, *flags[3:5], *flags[-4:]),
        *("--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"),
        "--disaggregation-decode-enable-offload-kvcache",
        before_start=functools.partial(server_faults.decode_alone, tmp_path / "order"),
    )

    def offload_a_page(salt):
        tokens = new_prompt(PAGE - 2)  # The answer fills the page.
        store(server, tokens, cache_salt=salt, bootstrap_host="127.0.0.1", bootstrap_room=0)

    def held(salt):
        return {it.hash: it.chunks for it in pool.stats().tenants}.get(shmcache.tenant_hash(salt))

    (tmp_path / "order.step").write_text("purge")
    for salt in ("purged", None, "kept"):
        offload_a_page(salt)
    eventually(lambda: held("kept"), 20)  # Pages are stored in order.
    (original,) = (space for space in pool.stats().namespaces if space.chunks)
    assert original.chunks == 2 and not held("purged")

    (tmp_path / "order.write_in_step").write_text("2")
    for salt in (None, "later"):
        offload_a_page(salt)
    eventually(lambda: held("later"), 20)
    assert [it.chunks for it in pool.stats().namespaces if it.name == original.name] == [2]


def test_the_linker_refuses_a_sliding_window_by_name(launch, model, pool):
    with pytest.raises(AssertionError, match="linker does not support a model with SWA"):
        launch(model("sliding"), "linker").wait()


def test_a_buffer_that_cannot_hold_the_longest_prompt_is_reported(launch, model, pool):
    log = launch(model(), "hicache", "--hicache-ratio", 0.25).wait().log
    assert "For prompts of up to 1024 tokens, set --hicache-size 1." in log


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_version_that_cannot_be_followed_runs_uncached(launch, model, oracle, pool, recipe):
    server = launch(model(), recipe, before_start=server_faults.lose_a_method)
    expected = oracle(tokens := new_prompt())
    for _ in range(2):
        check(server, tokens, expected, 0)
    assert "runs without the pool, because SGLang has no" in server.log
    assert pool.stats().chunks == 0
