"""What the connector costs when nothing is reused: scheduler time, and an engine's throughput."""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/integrations/vllm"))
from engines import Engine
from simulation import Shape, Simulation, make_config
from tiny_models import prompt, write_model

import shmcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = 128 << 10
STEP_TOKENS = 8192
HOOKS = (
    *("get_num_new_matched_tokens", "update_state_after_alloc", "build_connector_meta"),
    *("update_connector_output", "request_finished_all_groups"),
)


def scheduler_cost(pool):
    """vLLM's real scheduler prefills a 128K-token prompt, with a clock round each hook."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    shape = Shape(blocks=8300, block=16, step_tokens=STEP_TOKENS, max_tokens=LONG + 16)
    with tempfile.TemporaryDirectory() as folder:
        config = make_config(write_model(Path(folder)), pool, shape, {"chunk_tokens": 256})
        simulation = Simulation(config, shape)
    calls = []

    def timed(name, hook):
        def call(*args):
            began = time.thread_time()
            result = hook(*args)
            calls.append((name, time.thread_time() - began))
            return result

        return call

    connector = simulation.scheduler.connector
    for name in HOOKS:
        setattr(connector, name, timed(name, getattr(connector, name)))
    rows = []
    with contextlib.closing(simulation):
        for seed in range(9):
            calls.clear()
            assert simulation.run(prompt(LONG, seed)) == 0
            seconds = [spent for _, spent in calls]
            plans = [spent for name, spent in calls if name == "build_connector_meta"]
            later = statistics.median(plans[1 : LONG // STEP_TOKENS])
            rows.append((seconds[0], sum(seconds[:3]), later, sum(seconds)))
    labels = ("lookup", "whole first step", "each later step", "all 16 steps of the prefill")
    print("The scheduler's processor time for a 128K-token prompt that misses, median of 9:")
    for label, column in zip(labels, zip(*rows, strict=True), strict=True):
        print(f"  {label:28} {statistics.median(column) * 1e3:6.3f} ms")


def cpu_seconds(_):
    return time.process_time()


def throughput_cost(model, pool, rounds):
    """Two engines take the same new prompts in turn, so that drift in the machine cancels."""
    rng = random.Random(0)
    sizes = {"block_size": 128, "kv_cache_memory_bytes": 256 << 20}
    with (
        Engine(model, **sizes) as plain,
        Engine(model, pool, {"chunk_tokens": 256}, **sizes) as cached,
    ):
        walls, cpus = {plain: [], cached: []}, {plain: [], cached: []}
        for turn in range(rounds + 1):
            batch = [rng.choices(range(1000, 30000), k=512) for _ in range(2)]
            for engine in (plain, cached)[:: 1 if turn % 2 else -1]:
                cpu, began = engine.call(cpu_seconds), time.perf_counter()
                engine.generate(batch, 8)
                walls[engine].append(time.perf_counter() - began)
                cpus[engine].append(engine.call(cpu_seconds) - cpu)
        metrics = cached.metrics()
    print(f"Cost with no reuse, over {rounds} batches of two 512-token prompts:")
    for label, times in (("elapsed time", walls), ("processor time", cpus)):
        costs = [c / p - 1 for c, p in zip(times[cached][1:], times[plain][1:], strict=True)]
        error = statistics.stdev(costs) / rounds**0.5
        print(f"  {label:15} {statistics.mean(costs):+.1%}, standard error {error:.1%}")
    share = metrics["save_seconds"] / sum(walls[cached])
    saved = metrics["saved_bytes"] / 2**20
    print(f"  saving {saved:.0f} MiB took {share:.2%} of it, in the background")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    parser.add_argument("--rounds", type=int, default=30, help="0 times the scheduler alone")
    arguments = parser.parse_args()
    if arguments.rounds < 0 or arguments.rounds == 1:
        parser.error("--rounds must be 0, or at least 2")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    pool = f"bench-overhead-{os.getpid()}"
    with shmcache.create(pool, size="512MiB"):
        try:
            scheduler_cost(pool)
            if arguments.rounds:
                throughput_cost(arguments.model, pool, arguments.rounds)
        finally:
            shmcache.destroy(pool)


if __name__ == "__main__":
    main()
