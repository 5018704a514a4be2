"""A real engine shares with one of the last release, and hits what that stored on disk."""

import json
import subprocess
from pathlib import Path

import pytest
from compatibility import released
from daemons import Daemon, run_cli
from engines import CHUNK, Result, assert_same_output
from support import MIB, eventually
from tiny_models import prompt, write_adapter

import shmcache

HIT = 2 * CHUNK
OPTIONS = {"prefetch_timeout": 30}

_RELEASED_ENGINE = """
import dataclasses, json, os, sys

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output.
folder, model, pool = sys.argv[1:]
sys.path.append(folder)
import engine_patches, engines, shmcache
from vllm import LLM
from vllm.lora.request import LoRARequest

assert "released" in shmcache.__file__, shmcache.__file__
engine_patches.apply()
llm = LLM(**engines.engine_arguments(model, pool, enable_lora=True))
for line in sys.stdin:
    tokens, adapter = json.loads(line)
    lora = adapter and LoRARequest("tuned", 1, adapter)
    (result,) = engines._generate(llm, [tokens], 6, lora_request=lora)
    print(json.dumps(dataclasses.asdict(result)), file=answers, flush=True)
llm.llm_engine.engine_core.shutdown()
"""


class ReleasedEngine:
    def __init__(self, model, pool):
        self._process = released.start(
            _RELEASED_ENGINE,
            *(Path(__file__).parent, model, pool),
            env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_PLUGINS": "shmcache"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def generate(self, tokens, adapter=None):
        print(json.dumps([tokens, adapter]), file=self._process.stdin, flush=True)
        return Result(**json.loads(self._process.stdout.readline()))

    def close(self):
        with self._process:
            self._process.kill()


@pytest.fixture
def upgrade(llama, pool_name, tmp_path, start_engine):
    """A daemon with a disk tier and a quota, a released engine, and an upgraded one."""
    adapter = write_adapter(tmp_path / "adapter", seed=1)
    flags = "--disk", tmp_path / "disk", "--disk-size", "256MiB", "--quota", "llama/*=32MiB"
    daemons = [Daemon(pool_name, *flags, "--rm")]
    old = ReleasedEngine(llama, pool_name)

    def reboot():
        daemons[-1].stop()
        daemons.append(Daemon(pool_name, *flags, "--rm", "--warm", "off"))

    try:
        yield old, start_engine(llama, pool_name, OPTIONS, enable_lora=True), adapter, reboot
    finally:
        old.close()
        daemons[-1].stop()


def test_an_upgraded_engine_shares_with_the_release(upgrade, pool_name):
    from vllm.lora.request import LoRARequest

    old, new, adapter, reboot = upgrade

    def stats():
        with shmcache.attach(pool_name) as cache:
            return cache.stats()

    def generate(tokens, adapter=None):
        new.forget()
        (result,) = new.generate(
            [tokens], lora_request=adapter and LoRARequest("tuned", 1, adapter)
        )
        return result

    def check_hit(result, computed):
        assert (computed.cached, result.cached) == (0, HIT)
        assert_same_output([result], [computed])

    # While both run, each hits what the other has stored.
    first, second, third, fourth = (prompt(HIT + 5, f"upgrade {n}") for n in range(4))
    for lora in (None, adapter):
        computed = old.generate(first, lora)
        check_hit(generate(first, lora), computed)
        computed = generate(fourth, lora)
        check_hit(old.generate(fourth, lora), computed)

    # After a reboot, the upgraded engine finds the release's KV on disk.
    on_disk = [old.generate(tokens) for tokens in (second, third)]
    old.close()
    eventually(lambda: not any(tier.backlog for tier in stats().tiers), 60)
    reboot()
    eventually(lambda: any("weights" in it.fields for it in stats().namespaces), 60)
    eventually(lambda: 32 * MIB in [it.quota_bytes for it in stats().namespaces], 60)
    check_hit(generate(second), on_disk[0])

    (namespace,) = (it for it in stats().namespaces if it.chunks)
    assert run_cli("clear", "--pool", pool_name, "--namespace", namespace.name).returncode == 0
    assert [generate(tokens).cached for tokens in (second, third)] == [0, 0]
