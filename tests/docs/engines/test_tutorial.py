"""The tutorial's commands print what it shows, on real `vllm serve` with a real model."""

from pathlib import Path

from docs.shell import Shell
from huggingface_hub.constants import HF_HOME
from pages import code_blocks
from serving import free_port
from vllm import envs


def test_tutorial_runs_from_start_to_end():
    substitutions = {port: free_port() for port in ("8000", "8001", "8002")}
    substitutions["pip install -q ."] = "true"  # `make env-vllm` has just run it.
    variables = {
        "HF_HOME": HF_HOME,
        "VLLM_CACHE_ROOT": envs.VLLM_CACHE_ROOT,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # On a CPU, this is one process fewer to start.
    }
    # Two namespaces are compared in the order of their digests, which depend on the processor.
    either_dtype = r"torch\.(bfloat16|float32)"
    with Shell(substitutions, env=variables, varying=[either_dtype], patience=900) as shell:
        for block in code_blocks("tutorial.md", "(?:sh|console)"):
            shell.run(block)
        assert shell.run("jobs -r; ls") == ""
        assert not Path(f"/dev/shm/shmcache.{shell.pool}").exists()
