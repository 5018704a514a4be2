"""`stats` for people and for programs."""

import json
import re
import signal
import subprocess
from dataclasses import replace

import pytest
from daemons import COMMAND, environment, invoke
from rich.console import Console
from support import MIB, as_engine, eventually

import shmcache
from shmcache._daemon.metrics import metrics_of
from shmcache._pool.reports import note_device
from shmcache._pool.stats import TierStats
from shmcache.cli.stats_view import Earlier, view


def shown(pool):
    result = invoke("stats", "--pool", pool)
    assert result.exit_code == 0
    return result.output


def on_a_terminal(stats, earlier=None):
    console = Console(width=80, force_terminal=True, color_system=None)
    with console.capture() as capture:
        console.print(view(stats, earlier))
    return capture.get()


def test_json_is_the_stats_of_the_api(cache, pool_name):
    cache.put("key", bytes(MIB))
    printed = json.loads(invoke("stats", "--pool", pool_name, "--json").output)
    assert printed == cache.stats().as_dict()
    assert sum(printed["bytes"].values()) == printed["capacity_bytes"]


def test_piped_output_is_plain_and_fits_80_columns(cache, pool_name):
    cache.put("key", bytes(MIB))
    cache.lookup(["key", "absent"])
    cache.put("orphan", b"x", parent="absent")
    with cache.pin("key"), cache.reserve("half", 2 * MIB):
        text = shown(pool_name)
    for part in ("pinned 1 MiB", "writing 2 MiB", "50.0% hit ratio", "1 no parent", "no daemon"):
        assert part in text
    assert text.isascii()
    assert all(len(line) <= 80 and line == line.rstrip() for line in text.splitlines())


def test_names_stay_plain_text_and_whole(cache, pool_name):
    name = "[red]:smile:\x1b[2J\n" + "x" * 200
    with shmcache.attach(pool_name, namespace=name, name="[/b]\x07") as client:
        client.put("key", b"value")
        text = shown(pool_name)
    assert r"[red]:smile:\x1b[2J\n" + "x" * 200 in text
    assert r"[/b]\x07" in text


def test_field_that_keeps_two_engines_apart_is_named(cache, pool_name):
    base = {"weights": "a", "config": "a", "layout": "a", "kv_dtype": "bfloat16"}
    namespaces = {
        "model/1": base,
        "model/2": base | {"kv_dtype": "fp8"},
        "unrelated/3": base | {"weights": "b", "config": "b", "layout": "b"},
    }
    clients = [shmcache.attach(pool_name, namespace=name) for name in namespaces]
    for client, fields in zip(clients, namespaces.values(), strict=True):
        client.describe(fields)
    assert re.findall(".*differs.*", shown(pool_name)) == [
        "#3 differs from #2 in kv_dtype: fp8, not bfloat16"
    ]


def test_failed_cuda_registration_is_shown(cache, pool_name):
    note_device(cache._client, 32 * MIB, 1, "batch")
    assert "could not register all of the pool with CUDA" in " ".join(shown(pool_name).split())


def test_pool_that_is_too_small_says_so(cache, pool_name):
    for number in range(500):
        cache.put(f"{number}", bytes(MIB // 4))
    assert "too small" not in shown(pool_name)
    for number in range(500):
        cache.lookup([f"{number}"])
    text = shown(pool_name)
    assert "the pool is too small" in text
    assert re.search(r"age: 50% under \d+ s", text)


@pytest.mark.parametrize(("limit", "chunk"), [("pool", 65 * MIB), ("quota", 9 * MIB)])
def test_limit_below_a_chunk_or_a_prompt_says_so(cache, pool_name, limit, chunk):
    if limit == "quota":
        cache._pool.set_quotas({"default": 8 * MIB})
    assert not cache.put("large", bytes(chunk))
    assert f"the {limit} is smaller than one chunk" in " ".join(shown(pool_name).split())
    assert cache.put_prefix(["a", "b", "c", "d"], [bytes(chunk // 3)] * 4) == 2
    assert f"the {limit} is smaller than one prompt" in " ".join(shown(pool_name).split())
    for number in range(100):
        cache.put(f"{number}", b"small")
    assert "no room" not in shown(pool_name)


def test_pool_that_is_out_of_keys_says_so(cache, pool_name):
    for number in range(2000):
        cache.put(f"{number}", b"small")
    assert "run out of keys" in shown(pool_name)


def test_figures_of_an_old_and_busy_pool_are_never_cut(cache):
    before, many = cache.stats(), 123_456_789_012
    tier = TierStats("remote", many, many, 2**50, 2**50, 2**40, many, many, many)
    stats = replace(before, lookup_hits=many, lookup_misses=many, tiers=(tier,))
    text = on_a_terminal(stats, Earlier(replace(before, lookup_misses=many), 1000))
    assert "…" not in text
    assert text.count("123,456,789,012") >= 5
    assert "123,456,789/s  50.0% hit ratio, 100.0% now" in text


def test_watch_shows_rates_and_follows_the_name_to_a_new_pool(cache, pool_name, tmp_path):
    command = [*COMMAND, "stats", "--pool", pool_name, "--watch", "--interval", "0.05"]
    output = tmp_path / "output"
    with output.open("w") as file:
        watcher = subprocess.Popen(command, stdout=file, env=environment())
    try:
        eventually(lambda: re.search(r"lookups +0 +0/s", output.read_text()), 60)
        shmcache.destroy(pool_name)
        eventually(lambda: "was removed" in output.read_text(), 30)
        shmcache.create(pool_name, size="16MiB").close()
        eventually(lambda: ": 16 MiB" in output.read_text(), 30)
        watcher.send_signal(signal.SIGTERM)
        assert watcher.wait(30) == 0
    finally:
        watcher.kill()


def words(text):
    return " ".join(text.split())


def test_hit_ratio_is_of_the_tokens_that_the_engine_missed(cache, pool_name):
    before = cache.stats()
    as_engine(cache).report_request(missed=1000, evicted=100, too_short=50, too_late=250)
    as_engine(cache).report_request(missed=1000, served=980, skipped=20)
    text = words(shown(pool_name))
    assert "tokens 2,000 49.0% hit ratio" in text
    assert "default 0 0 B 49.0%" in text
    assert (
        "49.0% served by the pool, 30.0% new, 5.0% evicted, 2.5% shorter than a chunk, "
        "1.0% skipped by the request or its engine, 12.5% too late from a tier."
    ) in text
    assert "49.0% now" in on_a_terminal(cache.stats(), Earlier(before, 1))
    families = {family.name: family for family in metrics_of(cache.stats())}
    for name in ("shmcache_tokens", "shmcache_namespace_tokens"):
        counts = {sample.labels["outcome"]: sample.value for sample in families[name].samples}
        assert (counts["served"], counts["new"], sum(counts.values())) == (980, 600, 2000)


def test_the_time_saved_is_shown_as_an_estimate(cache, pool_name):
    assert "saved" not in shown(pool_name)
    as_engine(cache).report_request(missed=9000, served=9000, token_seconds=0.02)
    assert "Prefill time saved: an estimated 3 min" in words(shown(pool_name))
    families = {family.name: family for family in metrics_of(cache.stats())}
    for scope in ("shmcache", "shmcache_namespace"):
        assert families[f"{scope}_estimated_prefill_saved_seconds"].samples[0].value == 180


def test_last_clear_is_shown_with_who_asked(cache, pool_name):
    as_engine(cache).clear_because("it went to sleep")
    assert "cleared the namespace 'default': it went to sleep." in words(shown(pool_name))


def said_by_both(pool_name):
    return [words(invoke(command, "--pool", pool_name).output) for command in ("stats", "doctor")]


def test_stats_and_doctor_say_why_engines_of_one_model_do_not_share(cache, pool_name):
    base = {"_model": "tiny", "weights": "a", "layout": "a"}
    described = {
        "vllm/llama/1": base | {"_copies": "2"},
        "vllm/llama/2": base | {"kv_dtype": "fp8"},
        "vllm/llama/3": {"_model": "other", "weights": "b", "layout": "a", "_warning": "Hashing."},
    }
    clients = [shmcache.attach(pool_name, namespace=name) for name in described]
    for client, fields in zip(clients, described.values(), strict=True):
        client.describe(fields)
    stats, doctor = said_by_both(pool_name)
    for text in (stats, doctor):
        assert "kv_dtype: fp8, not default" in text
        assert "'vllm/llama/3': Hashing." in text
        assert "_copies" not in text
    assert "vllm/llama/3 (other)" in stats
    assert doctor.count("are of one model") == 1


def sized(tp, **more):
    return {"_model": "tiny", "parallel": f"tp={tp} pp=1", "pages": f"#{tp}"} | more


@pytest.mark.parametrize(
    ("engines", "advice"),
    [
        ([sized(2), sized(4)], 'set "store_tp_size": 4 in'),
        ([sized(2), sized(3), sized(4)], 'set "store_tp_size": 12 in'),
        ([sized(2), sized("any", store_tp_size="8", kv_heads="8")], 'set "store_tp_size": 8 in'),
        ([sized(2), sized(4, kv_dtype="fp8")], "make them agree"),
        ([sized(2), sized(4, parallel="tp=4 pp=2")], "make them agree"),
        ([sized(2), sized(2, pages="#other")], "make them agree"),
        ([sized(2), sized("many")], "make them agree"),
        ([sized(tp, weights="updated") for tp in (2, 4)], "make them agree"),
        ([sized(tp, _fixed_size="a state") for tp in (2, 4)], "store_tp_size refuses a state"),
    ],
)
def test_doctor_suggests_a_stored_size_only_where_that_would_help(
    cache, pool_name, engines, advice
):
    clients = [shmcache.attach(pool_name, namespace=f"vllm/llama/{n}") for n in range(len(engines))]
    for client, fields in zip(clients, engines, strict=True):
        client.describe(fields)
    assert said_by_both(pool_name)[1].count(advice) == len(engines) - 1


def test_quota_that_matches_no_namespace_is_a_warning(cache, pool_name):
    cache._pool.set_quotas({"def*": MIB, "Qwen": MIB})
    for text in said_by_both(pool_name):
        assert re.findall("quota '(.*?)' matches no namespace", text) == ["Qwen"]
