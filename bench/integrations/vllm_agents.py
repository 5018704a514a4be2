"""Whether `shmcache replay` predicts the connector: agents' traffic on vLLM's real scheduler.

The connector records its own trace, which is then replayed with as much room as the pool had. The
traffic and its scale are those of `bench.integrations.scale`. vLLM's own prefix cache is off, since
`replay` knows nothing of it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
from tiny_models import write_model

from bench.integrations.scale import traffic
from bench.integrations.scale.systems import CHUNK, ENGINE, ENGINE_TOKENS, pool

ENGINES = 4


def run(model, folder, rows, room):
    """Returns the share of the prompts' tokens that the connector reused."""
    shape = replace(ENGINE, prefix_caching=False, block=CHUNK, blocks=4 * ENGINE_TOKENS // CHUNK)
    with pool(model, ENGINES, room * CHUNK, shape, trace_dir=folder) as engines:
        tokens, computed = traffic.serve(engines, rows, traffic.Texts(), sticky=False)
    return 1 - computed / tokens


def predict(folder, room):
    def replay(sizes):
        command = [sys.executable, "-m", "shmcache", "replay", *Path(folder).glob("*.jsonl")]
        return json.loads(subprocess.check_output([*command, "--json", "--sizes", sizes]))

    share = room / replay("100%")["unique_blocks"]
    return replay(f"{100 * share}%")["sizes"][0]["hit_ratio"]["with_tails"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--chunks", nargs="+", type=int, default=(7000, 28000), help="of room")
    arguments = parser.parse_args()
    rows = traffic.agents(ENGINES, arguments.requests)
    print("| room, in chunks | tokens that the connector reused | `shmcache replay` predicts |")
    print("|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "llama"))
        for room in arguments.chunks:
            measured = run(model, traces := f"{folder}/traces-{room}", rows, room)
            print(f"| {room:,} | {measured:.1%} | {predict(traces, room):.1%} |", flush=True)


if __name__ == "__main__":
    main()
