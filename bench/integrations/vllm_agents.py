"""Whether `shmcache replay` predicts the connector: agents' traffic on vLLM's real scheduler.

The connector records its own trace, which is then replayed with as much room as the pool had. A
step stands for 0.1 s, and a chunk of 16 tokens for a block of 512. vLLM's own prefix cache is
off, since `replay` knows nothing of it.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
sys.path.insert(0, str(Path(__file__).parents[1] / "eviction"))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests/integrations/vllm"))
from agent_trace import rows
from simulated_groups import Idle
from simulation import Shape, Simulation, make_config
from tiny_models import VOCABULARY, write_model

import shmcache

CHUNK, CHUNK_KIB = 16, 16
STEP_MS = 100
CONVERSATIONS = 32
ENGINE = Shape(
    (Idle(),),
    prefix_caching=False,
    block=CHUNK,
    width=CHUNK_KIB * 1024 // (2 * CHUNK * 8),
    blocks=16384,
    step_tokens=1 << 17,
    max_tokens=1 << 14,
    max_requests=CONVERSATIONS,
)


def tokens_of(hash_ids):
    """Each id is spelled in two tokens, which fill a chunk."""
    return [token for one in hash_ids for token in divmod(one, VOCABULARY) * (CHUNK // 2)] + [1]


def run(model, pool, folder, requests):
    """Returns the share of the prompts' chunks that hit, and how many chunks the pool held."""
    config = make_config(model, pool, ENGINE, {"chunk_tokens": CHUNK, "trace_dir": folder})
    now = chunks = 0
    with contextlib.closing(Simulation(config, ENGINE)) as sim:
        for row in requests:
            while now < row["timestamp"]:
                sim.step(release=100)
                now += STEP_MS
            tokens = tokens_of(row["hash_ids"])
            # The outputs here are not those that the next prompts hold, so they are not saved.
            params = {"finish_reason": row["finish_reason"], "max_offload_tokens": len(tokens)}
            sim.add(tokens, row["duration_ms"] // STEP_MS, params=params)
            chunks += len(row["hash_ids"])
        sim.drain()
        return sim.counts["hit_tokens"] / CHUNK / chunks, sim.stats()["chunks"]


def predict(folder, share):
    traces = map(str, Path(folder).glob("*.jsonl"))
    command = [sys.executable, "-m", "shmcache", "replay", *traces, "--json"]
    output = subprocess.check_output([*command, "--sizes", f"{100 * share}%"])
    return json.loads(output)["sizes"][0]["hit_ratio"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pool-mib", type=int, default=16, help="16 holds about 940 chunks")
    arguments = parser.parse_args()
    requests = list(rows(arguments.requests, conversations=CONVERSATIONS))
    unique = len({one for row in requests for one in row["hash_ids"]})
    pool = f"bench-agents-{os.getpid()}"
    with tempfile.TemporaryDirectory() as folder:
        model, traces = write_model(Path(folder, "llama")), f"{folder}/traces"
        shmcache.create(pool, size=arguments.pool_mib << 20, min_chunk=CHUNK_KIB << 10).close()
        try:
            measured, room = run(model, pool, traces, requests)
        finally:
            shmcache.destroy(pool)
        predicted = predict(traces, room / unique)["shmcache"]
    print(f"With room for {room:,} of {unique:,} chunks, the connector hit {measured:.1%} of them.")
    print(f"For its trace, `shmcache replay` predicts {predicted:.1%}.")


if __name__ == "__main__":
    main()
