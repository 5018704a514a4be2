"""The manual's examples that need no engine, run as a reader would run them."""

import json
import re
import sys
from pathlib import Path

import pytest
from docs.shell import Shell
from pages import code_blocks

import shmcache

SHELL = "(?:sh|console)"
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMOL = LLAMA | {
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def python(shell, example):
    (shell.folder / "example.py").write_text(example)
    return shell.run(f"{sys.executable} example.py")


def write_config(shell, model, config):
    """A folder with the model's name on the Hub, so that the test downloads nothing."""
    (shell.folder / model).mkdir(parents=True)
    (shell.folder / model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "example", code_blocks("reference/api.md", "python"), ids=["prefix", "pin"]
)
def test_examples_of_the_api(example):
    with Shell() as shell:
        assert python(shell, example.replace('"example"', repr(shell.pool))) == ""
        assert not Path(f"/dev/shm/shmcache.{shell.pool}").exists()


def test_doctor_before_the_first_start():
    (doctor,) = code_blocks("operating/pool.md", SHELL)
    with Shell({"1GiB": "32MiB"}) as shell:
        assert "32 MiB" in shell.run(doctor)


def test_check_clear_and_destroy():
    (commands,) = code_blocks("reference/cli.md", SHELL)
    with Shell() as shell, shmcache.create(shell.pool, size="16MiB") as cache:
        cache.put("key", b"value")
        assert "1 chunk" in shell.run(commands)
        assert "key" not in cache
        assert cache.replaced()


def test_size_of_a_model():
    size, _, _ = code_blocks("operating/sizing.md", SHELL)
    with Shell() as shell:
        write_config(shell, "HuggingFaceTB/SmolLM2-135M-Instruct", SMOL)
        assert "23,040 bytes per token" in shell.run(size)


def test_replay_of_the_documented_row_from_two_engines():
    _, replay, _ = code_blocks("operating/sizing.md", SHELL)
    (row,) = code_blocks("reference/traces.md", "json")
    later = json.dumps(json.loads(row) | {"timestamp": 60_000})
    with Shell() as shell:
        write_config(shell, "meta-llama/Llama-3.1-8B", LLAMA)
        (shell.folder / "traces").mkdir()
        (shell.folder / "traces/first.jsonl").write_text(row)
        (shell.folder / "traces/second.jsonl").write_text(later + "\n")
        table = shell.run(replay)
    assert all(column in table for column in ("shmcache", "8 private", "timed LRU", "optimum"))
    assert re.search(r"1 TiB.* 50\.0", table), table


def test_the_quota_matches_the_connector_s_namespaces():
    _, _, daemon = code_blocks("operating/sizing.md", SHELL)
    with Shell({"64GiB": "64MiB", "16GiB": "16MiB"}) as shell:
        shell.run(daemon)
        with shmcache.attach(shell.pool, namespace="vllm/qwen3/5d0c") as cache:
            (quota,) = cache.stats().quotas
    assert (quota.bytes, quota.namespaces) == (16 << 20, 1)


def test_a_prefetch_brings_back_what_the_tiers_kept(tmp_path):
    pytest.importorskip("valkey")
    from tiers.tier_servers import NO_SERVER, PROGRAM, Server, eventually

    if not PROGRAM:
        pytest.skip(NO_SERVER)
    (daemon,) = code_blocks("operating/tiers.md", SHELL)
    (prefetch,) = code_blocks("operating/tiers.md", "python")
    server = Server(tmp_path)
    try:
        with Shell({"1GiB": "32MiB", "20GiB": "20MiB", "6379": server.port}) as shell:
            shell.run(daemon)
            with shmcache.attach(shell.pool) as cache:
                cache.put_prefix(shmcache.prefix_keys(range(1024))[:3], [bytes(4096)] * 3)
                eventually(lambda: [tier.backlog for tier in cache.stats().tiers] == [0, 0])
                assert all(tier.written_bytes for tier in cache.stats().tiers)
            shell.run("kill %1; wait; shmcache destroy")
            shell.run(daemon)
            assert python(shell, prefetch) == "3 leading chunks are in the pool now\n"
    finally:
        server.kill()
