"""The commands that start an engine in the README and on vLLM's page, with a tiny model."""

import pytest
from docs.shell import Shell
from pages import code_blocks
from serving import complete, free_port
from support import eventually
from tiny_models import new_prompt, write_servable_model
from vllm import envs

import shmcache

# The CPU build cannot compile a model, and would take most of the machine's memory for its own KV.
SMALL = "--gpu-memory-utilization 0.1 --kv-cache-memory-bytes 32M --enforce-eager"


@pytest.mark.parametrize(
    ("page", "model", "size", "chunks"),
    [
        ("../README.md", "HuggingFaceTB/SmolLM2-135M-Instruct", "8GiB", 5),
        ("engines/vllm.md", "Qwen/Qwen3-8B", "32GiB", 3),
    ],
)
def test_the_engine_saves_its_prompts_in_the_daemon_s_pool(page, model, size, chunks, tmp_path):
    folder, port = tmp_path / "model", free_port()
    write_servable_model(folder)
    variables = {"VLLM_CACHE_ROOT": envs.VLLM_CACHE_ROOT, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with Shell(env=variables, servers={"vllm serve": "startup complete"}, patience=900) as shell:
        shell.substitutions = {
            model: f"{folder} --host 127.0.0.1 --port {port} {SMALL}",
            size: "64MiB",
            "chat": shell.pool,
        }
        shell.run(next(block for block in code_blocks(page, "sh") if "vllm serve" in block))
        complete(f"http://127.0.0.1:{port}", new_prompt(1030), 2)
        with shmcache.attach(shell.pool) as cache:
            eventually(lambda: cache.stats().chunks == chunks, 60)
