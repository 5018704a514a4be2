"""Namespaces and keys stay as they were released, since stored KV is found by them.

No digest here may ever be changed. A new version of vLLM adds a row.
"""

import hashlib
import json
from pathlib import Path

import pytest
import vllm
from simulated_groups import Compressed, Full, Ring, State, Window
from simulation import CHUNK, Shape
from tiny_models import write_model
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

ENGINES = {
    "dense": Shape(),
    "window": Shape((Full(), Window(6))),
    "hybrid": Shape((Full(), State())),
    "compressed": Shape((Compressed(), Ring())),
    "parallel": Shape(tp=2, pp=2),
    "MLA": Shape(mla=True, tp=2),
    "drafter": Shape(),
    "LoRA": Shape(),
}
STORED = json.loads(Path(__file__).with_name("stored_names.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model and an adapter whose files have the same bytes on every machine."""
    folder = tmp_path_factory.mktemp("fixed")
    write_model(folder / "model")
    (folder / "model/model.safetensors").write_bytes(b"weights")
    (folder / "adapter").mkdir()
    (folder / "adapter/adapter_model.safetensors").write_bytes(b"adapter")
    return folder


def names(simulate, folder, kind):
    """The engine's namespace, and a digest of the keys that one request saves."""
    settings, request = {}, {}
    if kind == "drafter":
        drafter = {"model": str(folder / "model"), "num_speculative_tokens": 2}
        settings["speculative_config"] = drafter | {"method": "draft_model"}
    if kind == "LoRA":
        settings["change"] = lambda config: setattr(config, "lora_config", LoRAConfig())
        request["lora_request"] = LoRARequest("tuned", 1, str(folder / "adapter"))
    sim, digests = simulate(ENGINES[kind], model=str(folder / "model"), **settings), []
    sim.after_schedule = lambda plan: digests.extend(job.digests[1] for job in plan.saves)
    sim.run(range(2 * CHUNK + 2), cache_salt="tenant", **request)
    (namespace,) = (space.name for space in sim.cache.stats().namespaces if space.chunks)
    return f"{namespace} {hashlib.sha256(digests[0]).hexdigest()[:16]}"


@pytest.mark.parametrize("kind", ENGINES)
def test_an_engine_finds_its_kv_under_the_released_names(simulate, model, kind):
    if vllm.__version__ not in STORED:
        pytest.skip("needs a version of vLLM that has stored KV")
    assert names(simulate, model, kind) == STORED[vllm.__version__][kind]


def test_a_tail_keeps_its_key(simulate):
    sim, digests = simulate(), []
    sim.after_schedule = lambda plan: digests.extend(j.digests[-1] for j in plan.saves if j.tail)
    sim.run(range(CHUNK + 3), cache_salt="tenant")
    assert digests[0].hex() == "fffe7461696c00017af70bec430fed8e60b3b34ce7ea6fa86bfc20dc"
