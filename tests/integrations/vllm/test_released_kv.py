"""For each kind of engine that the release served, an upgraded one loads what that stored."""

import subprocess
from pathlib import Path

import pytest
import simulation
from compatibility import released
from simulated_groups import Full, Window
from simulation import CHUNK, Shape
from tiny_models import prompt, write_adapter, write_model
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

import shmcache
from shmcache.integrations.vllm._groups import replicas

TOKENS = prompt(4 * CHUNK + 1, "released")
ALL = 4 * CHUNK

#: The release's description of each engine, and today's.
SHAPES = {
    "dense": ({}, {}),
    "windows": ({"windows": (None, 6)}, {"groups": (Full(), Window(6))}),
    "parallel": ({"tp": 2, "pp": 2}, {"tp": 2, "pp": 2}),
    "MLA": ({"mla": True, "tp": 2}, {"mla": True, "tp": 2}),
    "MLA in stages": ({"mla": True, "tp": 2, "pp": 2}, {"mla": True, "tp": 2, "pp": 2}),
    "replicated heads": ({"tp": 4}, {"tp": 4, "replicas": 2}),
}


def store_with_the_release(tests, pool, tokens, values, cases):
    import sys

    sys.path.insert(0, tests)
    import simulation
    from vllm.config import LoRAConfig
    from vllm.lora.request import LoRARequest

    simulation._WEIGHTS = values
    for model, fields, overrides, adapter in cases:
        shape = simulation.Shape(**fields)
        config = simulation.make_config(model, pool, shape, **overrides)
        config.lora_config = adapter and LoRAConfig()
        engine = simulation.Simulation(config, shape)
        engine.run(tokens, lora_request=adapter and LoRARequest("tuned", 1, adapter))
        engine.close()


@pytest.fixture(scope="module")
def stored(llama, module_pool, tmp_path_factory):
    """Fills the pool through the release's own simulation, and returns the paths that it used."""
    released.folder()
    folder = tmp_path_factory.mktemp("released")
    for name in ("simulation.py", "engines.py", "tiny_models.py"):
        command = ["git", "show", f"{released.COMMIT}:tests/vllm/{name}"]
        (folder / name).write_bytes(subprocess.check_output(command, cwd=Path(__file__).parent))
    paths = {
        "adapter": write_adapter(folder / "adapter", seed=1),
        "drafter": write_model(folder / "drafter", seed=1),
        "large": write_model(folder / "large", seed=2),
    }
    with Path(paths["large"], "extra.safetensors").open("wb") as file:
        file.truncate((2 << 30) + 1)  # It takes no room on the disk.
    cases = [(llama, fields, {}, None) for fields, _ in SHAPES.values()]
    cases += [(llama, {}, {}, paths["adapter"]), (llama, {}, drafting(paths), None)]
    cases += [(paths["large"], {}, {}, None)]
    released.call(
        store_with_the_release, str(folder), module_pool, TOKENS, simulation._WEIGHTS, cases
    )
    return paths


@pytest.fixture
def pool_name(module_pool):
    return module_pool


def drafting(paths):
    settings = {"method": "draft_model", "model": paths["drafter"], "num_speculative_tokens": 2}
    return {"speculative_config": settings}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_hits(stored, simulate, monkeypatch, name):
    shape = Shape(**SHAPES[name][1])
    # With no model here, this stands for the projections that repeat their heads.
    monkeypatch.setattr(replicas, "_replicas_by_layer", lambda: {id(None): shape.replicas})
    assert simulate(shape).run(TOKENS) == ALL


def test_an_adapter_hits(stored, simulate):
    engine = simulate(change=lambda config: setattr(config, "lora_config", LoRAConfig()))
    assert engine.run(TOKENS, lora_request=LoRARequest("tuned", 1, stored["adapter"])) == ALL


def test_an_engine_with_a_drafter_hits(stored, simulate):
    assert simulate(**drafting(stored)).run(TOKENS) == ALL


def test_a_model_that_the_release_knew_by_its_times_hits(stored, simulate, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert simulate(model=stored["large"]).run(TOKENS) == ALL


def test_a_setting_that_the_release_overlooked_misses(stored, simulate):
    assert simulate(additional_config={"fused": True}).run(TOKENS) == 0


def test_a_reset_clears_what_the_release_stored(stored, simulate, pool_name):
    engine = simulate(**drafting(stored))
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    with shmcache.attach(pool_name) as cache:
        chunks = {space.name: space.chunks for space in cache.stats().namespaces}
    assert [chunks[name] for name in engine.side.identity.namespaces] == [0, 0]
