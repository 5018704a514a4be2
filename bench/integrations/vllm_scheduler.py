"""What a connector adds to the processor time of vLLM's scheduler, with no model.

Each case runs with no connector, with ours, and with vLLM's own OffloadingConnector, which is told
to save answers as ours does. Only the scheduler's thread counts, and only while it is in `schedule`
or `update_from_output`. Each figure is the least of several rounds. The exit status is 1 if, with
256 requests decoding, ours adds more than a fifth of what theirs does.
"""

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from vllm_traffic import ENGINE, OffloadingWorker

# isort: split
from simulation import BareWorker, Simulation, make_config
from tiny_models import prompt, write_model
from vllm.config import KVTransferConfig

import shmcache

SHAPE = replace(ENGINE, blocks=32768, step_tokens=8192, max_tokens=40000, max_requests=256)
ROUNDS, DECODE_STEPS, LONG = 3, 256, 32768
MOST_SHARE = 0.2


class Timed:
    """An engine whose scheduler's time adds up in `seconds`."""

    def __init__(self, sim):
        self.sim, self.seconds = sim, 0.0
        for name in ("schedule", "update_from_output"):
            setattr(sim.scheduler, name, self._timed(getattr(sim.scheduler, name)))

    def _timed(self, method):
        def timed(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            self.seconds += time.thread_time() - began
            return result

        return timed

    def take_seconds(self):
        seconds, self.seconds = self.seconds, 0.0
        return seconds


def decoding(engines, seed):
    """The seconds of one step, over a stretch in which each request completes one chunk.

    The engines take turns at each step, so that they meet the same noise.
    """
    for engine in engines:
        for number in range(SHAPE.max_requests):
            engine.sim.add(prompt(300 + number, f"{seed} {number}"), DECODE_STEPS + 24)
        engine.sim.steps(20, release=1000)
        engine.take_seconds()
    for _ in range(DECODE_STEPS):
        for engine in engines:
            engine.sim.step(release=1000)
    seconds = [engine.take_seconds() / DECODE_STEPS for engine in engines]
    for engine in engines:
        engine.sim.drain()
    return seconds


def long_prompt(engines, seed):
    """The seconds of all the steps of one request. With the same seed again, it is a hit."""
    for engine in engines:
        assert engine.sim.scheduler.reset_prefix_cache()
        engine.sim.add(prompt(LONG + 1, f"long {seed}"))
        engine.take_seconds()
        engine.sim.drain()
    return [engine.take_seconds() for engine in engines]


CASES = {
    "one step with 256 requests decoding": decoding,
    "a 32K-token miss": long_prompt,
    "a 32K-token hit": long_prompt,
}


def start(stack, model, pool, shards):
    offloading = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 28, "offload_prompt_only": False},
    )
    ours, options = (
        replace(SHAPE, heads=shards or 0),
        {"chunk_tokens": None, "store_tp_size": shards},
    )
    sims = [
        Simulation(make_config(model, None, SHAPE), SHAPE, worker=BareWorker),
        Simulation(make_config(model, pool, ours, options), ours),
        Simulation(
            make_config(model, None, SHAPE, kv_transfer_config=offloading),
            SHAPE,
            worker=OffloadingWorker,
        ),
    ]
    return [Timed(stack.enter_context(contextlib.closing(sim))) for sim in sims]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store-tp-size", type=int, help="our connector's setting")
    shards = parser.parse_args().store_tp_size
    pool, least = f"bench-scheduler-{os.getpid()}", {case: [float("inf")] * 3 for case in CASES}
    with contextlib.ExitStack() as stack:
        model = write_model(Path(stack.enter_context(tempfile.TemporaryDirectory()), "llama"))
        shmcache.create(pool, size=(shards or 1) * (256 << 20), min_chunk="8KiB").close()
        stack.callback(shmcache.destroy, pool)
        engines = start(stack, model, pool, shards)
        gc.disable()  # A collection would be charged to whichever engine happened to start it.
        for seed in range(ROUNDS):
            for case, run in CASES.items():
                gc.collect()
                least[case] = list(map(min, least[case], run(engines, seed)))
    print("| the scheduler's time for | no connector | shmcache | vLLM's offloading |")
    print("|---|---|---|---|")
    for case, (alone, *others) in least.items():
        cells = [f"{1e3 * seconds:.2f} ms ({seconds / alone - 1:+.0%})" for seconds in others]
        print(f"| {case} | {1e3 * alone:.2f} ms | {' | '.join(cells)} |")
    alone, ours, theirs = next(iter(least.values()))
    if ours - alone > MOST_SHARE * (theirs - alone):
        sys.exit(
            "\nWhile decoding, shmcache adds more than a fifth of what vLLM's offloading does."
        )


if __name__ == "__main__":
    main()
