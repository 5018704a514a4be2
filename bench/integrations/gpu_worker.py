"""What a 32K-token save and load cost the engine's own thread, beside vLLM's OffloadingConnector.

Run it with `make bench-gpu-worker`. Each connector runs in vLLM's real scheduler and GPU worker on
the stand-in for CUDA, with the KV shape of a real model. The forward pass is left out and no bytes
move, so what remains is processor time. The engine waits after each step until the copies have
ended, so that a slow machine adds no steps. Times are medians.

A real driver also spends about 0.5 microseconds on each copy of a batch, on the calling thread.
"""

import argparse
import contextlib
import functools
import json
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import product
from pathlib import Path

import stand_in

import shmcache
from shmcache.integrations._common import live_weights

#: The layers and KV heads of one rank. A head has 128 dimensions.
MODELS = {"Llama 8B": (32, 8), "Llama 70B TP8": (80, 1)}
#: vLLM 0.35 gives each layer a storage of its own. With these settings it keeps one, as 0.33 does.
LAYOUTS = {
    "0.33": {"enable_extensible_kv_cache": False, "block_size": 16},
    "0.35": {"block_size": 64},
}
DTYPES = {"bf16": "auto", "fp8": "fp8"}
CONNECTORS = ("ShmCacheConnector", "OffloadingConnector")
TOKENS = 32768
STEP_TOKENS = 8192
STEP_SECONDS = 0.1
DEVICE_BYTES = 80 << 30
DEVICE_WORK = ("cuMemcpyAsync", "cuMemcpyBatchAsync", "cuLaunchKernel", "python_kernels")


class Stopwatch:
    """Adds up the processor time that the calling thread spends inside connectors."""

    def __init__(self):
        self.seconds = Counter()
        self._running = False

    def watch(self, connector, side):
        for name in dir(connector):
            if not name.startswith("_") and callable(getattr(type(connector), name, None)):
                setattr(
                    connector, name, functools.partial(self._time, side, getattr(connector, name))
                )

    def _time(self, side, method, *args, **kwargs):
        if self._running:
            return method(*args, **kwargs)
        self._running, began = True, time.thread_time()
        try:
            return method(*args, **kwargs)
        finally:
            self.seconds[side] += time.thread_time() - began
            self._running = False


def write_config(folder, layers, heads):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 512}
    config |= {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 2 * TOKENS}
    config |= {"num_hidden_layers": layers, "head_dim": 128}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    Path(folder, "config.json").write_text(json.dumps(config))


def step_without_model(runner, scheduler, scheduled, *_, **__):
    """Makes a step's calls to the connector, and samples one token at the end of a prompt."""
    from vllm.v1.outputs import ModelRunnerOutput

    names = list(scheduled.num_scheduled_tokens)
    requests = [scheduler.requests[name] for name in names]
    runner.kv_connector.handle_preemptions(scheduled)
    return ModelRunnerOutput(
        req_ids=names,
        sampled_token_ids=[[1] * (r.num_computed_tokens >= r.num_tokens) for r in requests],
        kv_connector_output=runner.kv_connector.no_forward(scheduled).kv_connector_output,
    )


def start_engine(folder, transfer, layout, kv_dtype, kv_bytes):
    """Returns the engine, and a stopwatch on both sides of its connector."""
    from vllm import LLM
    from vllm.config import KVTransferConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    GPUModelRunner.profile_run = lambda *_, **__: None
    GPUModelRunner._dummy_run = lambda *_, **__: (None, ())  # Nothing reads its hidden states.
    # A sample of the weights is taken and awaited as usual, but it too moves no bytes.
    live_weights._Read.matches = lambda read: bool(read.result())
    stand_in.reset()  # The connector's self-check needs real copies.
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        async_scheduling=False,
        dtype="bfloat16",
        kv_cache_dtype=DTYPES[kv_dtype],
        max_model_len=TOKENS + 256,
        max_num_batched_tokens=STEP_TOKENS,
        max_num_seqs=1,
        gpu_memory_utilization=(kv_bytes + (256 << 20)) / DEVICE_BYTES,
        kv_transfer_config=KVTransferConfig(
            kv_role="kv_both", kv_load_failure_policy="recompute", **transfer
        ),
        **LAYOUTS[layout],
    )
    stand_in.configure(move_bytes=False)
    core = llm.llm_engine.engine_core.engine_core
    runner = core.model_executor.driver_worker.model_runner
    runner.execute_model = functools.partial(step_without_model, runner, core.scheduler)
    stopwatch = Stopwatch()
    stopwatch.watch(core.scheduler.connector, "scheduler")
    stopwatch.watch(runner.kv_connector.kv_connector, "worker")
    return llm, stopwatch


def serve(llm, stopwatch, tokens, expected_hit):
    from vllm import SamplingParams

    engine, outputs = llm.llm_engine, []
    engine.add_request("one", {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1))
    stopwatch.seconds.clear()
    with stand_in.counting() as calls:
        while engine.engine_core.engine_core.scheduler.has_requests():
            outputs += engine.step()
            time.sleep(STEP_SECONDS)
    assert outputs[-1].num_cached_tokens == expected_hit, outputs[-1].num_cached_tokens
    return {
        "scheduler ms": stopwatch.seconds["scheduler"] * 1e3,
        "worker ms": stopwatch.seconds["worker"] * 1e3,
        "both ms": stopwatch.seconds.total() * 1e3,
        "device calls": sum(calls[name] for name in DEVICE_WORK),
        "copies in batches": calls["batched_copies"],
    }


def clear_pool(pool):
    with shmcache.attach(pool) as cache:
        namespaces = cache.stats().namespaces
    for namespace in namespaces:
        with shmcache.attach(pool, namespace=namespace.name) as cache:
            cache.clear()


def measure(model, layout, kv_dtype, connector, repeats):
    """Starts an engine, and returns the figures of each save and each load."""
    layers, heads = MODELS[model]
    size = TOKENS * layers * heads * 2 * 128 * (1 if kv_dtype == "fp8" else 2) * 9 // 8
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_config(folder, layers, heads)
        settings = {"cpu_bytes_to_use": size}
        if connector == "ShmCacheConnector":
            settings = {"pool": f"bench-{os.getpid()}"}
            shmcache.create(settings["pool"], size=size).close()
            stack.callback(shmcache.destroy, settings["pool"])
        transfer = {"kv_connector": connector, "kv_connector_extra_config": settings}
        llm, stopwatch = start_engine(folder, transfer, layout, kv_dtype, size)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        runs = {"save": [], "load": []}
        for seed in range(1 + repeats):
            tokens = random.Random(seed).choices(range(512), k=TOKENS + 1)
            if connector == "ShmCacheConnector":
                clear_pool(settings["pool"])
            else:
                assert scheduler.connector.reset_cache()
            for kind, hit in [("save", 0), ("load", TOKENS)]:
                # After the engine's own reset shmcache checks all the weights, which moves bytes.
                assert scheduler.kv_cache_manager.block_pool.reset_prefix_cache()
                runs[kind].append(serve(llm, stopwatch, tokens, hit))
        assert not stand_in.take_violations(), "the stand-in could not run this connector properly"
        return {kind: figures[1:] for kind, figures in runs.items()}  # the first run warms up


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--kv-dtype", choices=DTYPES, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    logging.getLogger("shmcache").setLevel(logging.ERROR)  # It warns of every clear.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # The pool is then removed.
    cases = product(
        arguments.model or MODELS,
        arguments.layout or LAYOUTS,
        arguments.kv_dtype or DTYPES,
        CONNECTORS,
    )
    for number, case in enumerate(cases):
        results = measure(*case, arguments.repeats)
        columns = list(results["save"][0])
        if not number:
            print_row(["model", "layout", "dtype", "connector", "copy", *columns])
            print_row(["---"] * (5 + len(columns)))
        for kind, runs in results.items():
            medians = [round(statistics.median(run[name] for run in runs), 1) for name in columns]
            print_row([*case, kind, *medians])


if __name__ == "__main__":
    main()
