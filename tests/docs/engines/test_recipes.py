"""One machine goes through every recipe in turn, under real `vllm serve` with a tiny model.

The page's own blocks change the daemon and the pool. The tests do what its prose tells the reader
to do with engines, and check what it promises.
"""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from compatibility import released
from docs.shell import Shell
from pages import code_blocks
from serving import Server
from support import MIB, eventually
from tiny_models import new_prompt, write_servable_model

import shmcache

PAGE = "operating/recipes.md"
TRACES = "/var/tmp/traces"
HIT = 512


class Machine:
    """A shell in which the page is followed, and the engines that use its pool."""

    def __init__(self, stack):
        self._stack = stack
        self.shell = stack.enter_context(Shell(varying=[r"#\d"]))
        self.models = self.shell.home / "models"
        self.traces = self.shell.home / "traces"
        self.shell.substitutions = {"GiB": "MiB", "/models": self.models, TRACES: self.traces}
        self.blocks = code_blocks(PAGE, "(?:sh|console)")
        self.settings = [
            json.loads(block.replace(TRACES, str(self.traces)))
            for block in code_blocks(PAGE, "json")
        ]

    def follow_next_block(self):
        return self.shell.run(self.blocks.pop(0))

    def serve(self, model, settings=None, environment=None):
        settings = {"prefetch_timeout": 60} | (settings or {})
        server = Server(
            str(self.models / model),
            self.shell.pool,
            kv_bytes=32 * MIB,
            settings=settings,
            environment=environment,
        )
        return self._stack.enter_context(server).wait()

    def stats(self):
        with shmcache.attach(self.shell.pool) as cache:
            return cache.stats()

    def store(self, engine):
        """Have an engine compute a new prompt, and return its answer once the pool has the KV."""
        before = self.stats().stores
        answer = engine.complete(new_prompt(HIT + 8), 4)
        assert answer.cached_tokens == 0
        eventually(lambda: self.stats().stores >= before + 2, 60)
        return answer


def assert_hits(engine, computed):
    answer = engine.complete(computed.prompt_tokens, 4)
    assert (answer.cached_tokens, answer.tokens) == (HIT, computed.tokens)


@pytest.fixture
def newest_vllm(tmp_path):
    """The environment of an engine of the newest vLLM, whose wheel has no kernels for the CPU.

    It gets those that were built for the installed vLLM, and Triton's interpreter.
    """
    wheel, triton = (Path(os.environ[name]) for name in ("NEWEST_VLLM_WHEEL", "TRITON_PACKAGE"))
    (installed,) = Path(sys.prefix).glob("lib/*/site-packages/vllm")
    kernels = [installed / f"_C{kind}.abi3.so" for kind in ("", "_AVX2", "_AVX512")]
    (tmp_path / "vllm").mkdir()
    for path in [*(wheel / "vllm").iterdir(), *kernels]:
        (tmp_path / "vllm" / path.name).symlink_to(path)
    (tmp_path / "triton").symlink_to(triton)
    folders = os.pathsep.join(map(str, [tmp_path, wheel, os.environ["PYTHONPATH"]]))
    return {"PYTHONPATH": folders, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def upgrade_shmcache(machine):
    """Returns an upgraded engine."""
    release = {"PYTHONPATH": released.environment()["PYTHONPATH"]}
    machine.shell.run(f"TODAY=$PYTHONPATH PYTHONPATH={release['PYTHONPATH']}")
    machine.shell.run("shmcache daemon --size 32GiB &")
    old = machine.serve("v1", environment=release)
    kept = machine.store(old)

    machine.shell.run("PYTHONPATH=$TODAY")
    machine.follow_next_block()
    new = machine.serve("v1")
    assert_hits(new, machine.store(old))
    assert_hits(old, machine.store(new))
    old.kill()
    assert_hits(new, kept)
    return new


def upgrade_vllm(machine, old, environment):
    new = machine.serve("v1", machine.settings.pop(0), environment)
    assert ["0.33.0" in engine.get("/version") for engine in (old, new)] == [True, False]
    assert "sharing" not in machine.shell.run("shmcache doctor")
    assert_hits(new, machine.store(old))
    assert_hits(old, machine.store(new))
    return new


def resize(machine, first, second):
    never_hit = machine.store(first), machine.store(second)
    machine.follow_next_block()
    assert machine.stats().size_bytes == 64 * MIB
    # Even an idle engine must let go of the old pool, or its memory would never be freed.
    eventually(lambda: not maps_a_destroyed_pool(machine.shell.pool), 60)
    eventually(lambda: sum(c.name == "vllm scheduler" for c in machine.stats().clients) == 2, 60)
    assert_hits(second, never_hit[0])
    assert_hits(first, never_hit[1])


def maps_a_destroyed_pool(pool):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            if f"{pool} (deleted)" in Path(f"/proc/{process.pid}/maps").read_text():
                return True
    return False


def roll_out_weights(machine, old):
    """The new engine also records a trace, which saves the next recipe the start of another."""
    computed = machine.store(old)
    new = machine.serve("v2", machine.settings.pop(0))
    answer = new.complete(computed.prompt_tokens, 4)
    assert answer.cached_tokens == 0 and answer.tokens != computed.tokens
    old.kill()

    def namespace_of(model):
        (found,) = (
            one
            for one in machine.stats().namespaces
            if one.name.startswith("vllm/") and one.fields["_model"].endswith(model)
        )
        return found

    (shown,) = set(re.findall(r"vllm/llama/\w+", machine.blocks[0]))
    machine.shell.substitutions[shown] = namespace_of("v1").name
    eventually(lambda: namespace_of("v2").chunks >= 3, 60)
    machine.follow_next_block()
    eventually(lambda: machine.stats().chunks == namespace_of("v2").chunks >= 3, 60)
    return new


def replay_a_trace(machine, engine):
    prompts = [new_prompt(4 * HIT) for _ in range(12)]  # Their KV takes 48 MiB.
    for tokens in prompts * 2:
        engine.complete(tokens, 1)
    (trace,) = machine.traces.glob("*.jsonl")
    eventually(lambda: len(trace.read_text().splitlines()) > 2 * len(prompts), 60)
    ratios = re.findall(r"MiB +([\d.]+)%", machine.follow_next_block())
    small, enough, large = map(float, ratios)
    assert small < enough == large


def test_recipes_hold_one_after_another(newest_vllm):
    with contextlib.ExitStack() as stack:
        machine = Machine(stack)
        for seed, model in enumerate(["v1", "v2"]):
            write_servable_model(machine.models / model, seed)
        engine = upgrade_shmcache(machine)
        newest = upgrade_vllm(machine, engine, newest_vllm)
        resize(machine, engine, newest)
        newest.kill()
        replay_a_trace(machine, roll_out_weights(machine, engine))
        assert machine.blocks == machine.settings == []
